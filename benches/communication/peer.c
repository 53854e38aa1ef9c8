/* Times MPI itself between two ranks, as main.rs times shardtensor. It reuses its buffers, checks
 * nothing, and takes no locks. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

/* Some processors copy 15 times slower when the two addresses lie at nearly the same place in
 * their pages. So the data, the window's copy and the result each start at another quarter of one,
 * away from the buffers that MPI allocates. */
enum { PAGE = 4096, START = PAGE / 2 };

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

/* The seconds that one call takes. */
double time_calls(const char *name, int size, int warm_up, int calls) {
    void (*call)(void) = !strcmp(name, "get")          ? get
                         : !strcmp(name, "put")        ? put
                         : !strcmp(name, "all_reduce") ? all_reduce
                                                       : all_to_all;
    int one_sided = call == get || call == put;
    size_t room = (size / PAGE + 2) * (size_t)PAGE;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    bytes = size;
    float *both = aligned_alloc(PAGE, 2 * room);
    if (!both) MPI_Abort(MPI_COMM_WORLD, 1);
    for (size_t at = 0; at < 2 * room / sizeof(float); at++) both[at] = 1;
    data = both + PAGE / 4 / sizeof(float);
    result = both + (room + 3 * PAGE / 4) / sizeof(float);
    if (one_sided) {
        void *exposed;
        MPI_Win_allocate(room, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
        if (rank == 1) memcpy(exposed, both, room);
        MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
        MPI_Barrier(MPI_COMM_WORLD);
    }

    for (int done = 0; done < warm_up; done++) call();
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int done = 0; done < calls; done++) call();
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Barrier(MPI_COMM_WORLD);

    if (one_sided) {
        MPI_Win_unlock_all(window);
        MPI_Win_free(&window);
    }
    free(both);
    return seconds;
}
