"""The process stays Python's."""

import sys

from support import run, script


def test_ctrl_c_ends_a_search_while_other_threads_run():
    script(
        """
        import os, signal, threading
        st.size()
        # Long work, which a thread can interrupt only if the call has released the GIL.
        points = np.random.default_rng(0).random((30_000, 40), np.float32)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            st.knn(points[:5000], points, 8)
        except KeyboardInterrupt:
            small = cloud(20)
            assert_nearest(st.knn(small, small, 2), all_distances(small, small), 2)
        else:
            raise AssertionError("not interrupted")
    """,
        SHARDTENSOR_THREADS="1",
    )


def test_signals_and_malloc_are_untouched():
    source = """
        import ctypes
        libc = ctypes.CDLL(None)
        class Info(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in "a b c mapped e f g h i j".split()]
        libc.mallinfo2.restype = Info

        def state():
            handlers = [ctypes.create_string_buffer(256) for _ in range(32)]
            for number, handler in enumerate(handlers):
                libc.sigaction(number, None, handler)
            before = libc.mallinfo2().mapped
            block = bytes(100 << 20)
            return [handler.raw[:8] for handler in handlers], libc.mallinfo2().mapped - before

        before = state()
        st.knn(cloud(50), cloud(50), 3)
        assert state() == before and before[1] == 1
    """
    script(source)
    script(source, ranks=2)


def test_a_forked_worker_searches_alone():
    source = """
        import multiprocessing
        points = cloud(20)
        index = st.SearchIndex(points)
        def work():
            assert_nearest(st.knn(points, points, 2), all_distances(points, points), 2)
            try:
                index.knn(points, 1)
            except st.InvalidError as error:
                print(error)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert worker.exitcode == 0 and len(index.knn(points, 1)[0]) == 20
    """
    assert script(source, ranks=2).count("after the fork") == 2


def test_under_torchrun_a_call_is_local(tmp_path):
    (tmp_path / "main.py").write_text("""
import shardtensor as st
from support import cloud
assert st.size() == 1 and st.knn(cloud(5), cloud(5), 1)[0].max() == 4
try:
    st.knn(cloud(5), cloud(5), 1, ranks=True)
except st.InvalidError as error:
    print(error)
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    done = run([*torchrun, "--nproc-per-node", "2", tmp_path / "main.py"])
    assert done.returncode == 0 and done.stdout.count("mpirun or srun") == 2, done.stderr
