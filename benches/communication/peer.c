/* Times MPI itself between two ranks, as main.rs times shardtensor. It reuses its buffers, checks
 * nothing, and takes no locks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* Some processors copy 15 times slower when the two addresses lie at nearly the same place in
 * their pages, so the data starts half a page into the window. */
enum { BATCHES = 9, PAGE = 4096, START = PAGE / 2 };

static int rank, bytes;
static float *data, *result;
static MPI_Win window;

static void get(void) {
    if (rank != 0) return;
    MPI_Get(result, bytes, MPI_BYTE, 1, START, bytes, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static void put(void) {
    if (rank != 0) return;
    MPI_Put(data, bytes, MPI_BYTE, 1, START, bytes, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static void all_reduce(void) {
    MPI_Allreduce(data, result, bytes / sizeof(float), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

/* A rank does not copy its own part, as shardtensor does not. */
static void all_to_all(void) {
    int lens[2] = {0, 0}, starts[2] = {0, 0};
    lens[1 - rank] = bytes;
    MPI_Alltoallv(data, lens, starts, MPI_BYTE, result, lens, starts, MPI_BYTE, MPI_COMM_WORLD);
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void time_calls(const char *name, void (*call)(void)) {
    int calls = (32 << 20) / bytes;
    calls = calls < 1 ? 1 : calls > 500 ? 500 : calls;
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int done = 0; done < calls; done++) call();
        times[batch] = (MPI_Wtime() - start) / calls;
    }
    qsort(times, BATCHES, sizeof *times, ascending);
    if (rank == 0) printf("%s %d %e\n", name, bytes, times[BATCHES / 2]);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int argument = 1; argument < argc; argument++) {
        float *exposed;
        bytes = atoi(argv[argument]);
        size_t room = (bytes / PAGE + 2) * (size_t)PAGE;
        data = aligned_alloc(PAGE, room);
        result = aligned_alloc(PAGE, room);
        if (!data || !result) MPI_Abort(MPI_COMM_WORLD, 1);
        MPI_Win_allocate(room, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
        for (size_t at = 0; at < room / sizeof(float); at++) exposed[at] = data[at] = result[at] = 1;
        MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
        time_calls("get", get);
        time_calls("put", put);
        MPI_Win_unlock_all(window);
        MPI_Win_free(&window);
        time_calls("all_reduce", all_reduce);
        time_calls("all_to_all", all_to_all);
        free(data);
        free(result);
    }
    return MPI_Finalize();
}
