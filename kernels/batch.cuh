// Many jobs in one launch. They travel as its arguments, so nothing is uploaded.
#pragma once

#include "common.cuh"

constexpr int BATCH_WORDS = 480;

template <class Job> struct Batch {
    static constexpr int CAPACITY = BATCH_WORDS / (1 + sizeof(Job) / 8);

    // Jobs have consecutive runs of blocks. Those that are unused start past any block.
    struct {
        i64 first_block;
        Job job;
    } entries[CAPACITY];

    // Calls `body` with this block's job, and this thread's index within that job.
    template <class Body> __device__ void run(Body body) const {
        int low = 0;
        for (int high = CAPACITY; high - low > 1;) {
            const int middle = (low + high) / 2;
            (entries[middle].first_block <= blockIdx.x ? low : high) = middle;
        }
        body(entries[low].job, thread_index() - entries[low].first_block * blockDim.x);
    }
};
