// A stream runs its work on a thread, and as late as CUDA allows: only when something waits for it.
// So a missing event shows as a wrong number or as a use after free, and not by luck.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

struct CUctx_st {
    // Among all GPUs of the machine, whichever are visible.
    int gpu;
};

namespace emulator {
extern thread_local CUctx_st* context;
}

struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
    explicit CUstream_st(CUctx_st* context) : context(context) {}

    // Gives the work's number, from 1.
    uint64_t push(std::function<void()> work) {
        std::lock_guard lock(mutex);
        queue.push_back(std::move(work));
        if (++pushed > demanded + LONGEST_QUEUE) raise_demand(pushed);
        return pushed;
    }

    uint64_t last() {
        std::lock_guard lock(mutex);
        return pushed;
    }

    // Lets the work up to a number run, and tells whether it has.
    bool demand(uint64_t number) {
        std::lock_guard lock(mutex);
        raise_demand(number);
        return done >= number;
    }

    void wait(uint64_t number) {
        std::unique_lock lock(mutex);
        raise_demand(number);
        const auto mine = awaited.insert(number);
        changed.wait(lock, [&] { return done >= number; });
        awaited.erase(mine);
    }

    // Runs until `close`, and then finishes what is left.
    void open() {
        std::thread([self = shared_from_this()] { self->serve(); }).detach();
    }

    void close() {
        std::lock_guard lock(mutex);
        closed = true;
        demanded = pushed;
        changed.notify_all();
    }

    CUctx_st* const context;

  private:
    static constexpr uint64_t LONGEST_QUEUE = 256;

    void raise_demand(uint64_t number) {
        if (number <= demanded) return;
        demanded = number;
        changed.notify_all();
    }

    void serve() {
        std::unique_lock lock(mutex);
        while (changed.wait(lock, [&] { return closed || done < demanded; }), done < demanded) {
            auto work = std::move(queue.front());
            queue.pop_front();
            lock.unlock();
            work();
            lock.lock();
            ++done;
            if (awaited.count(done)) changed.notify_all();
        }
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> queue;
    std::multiset<uint64_t> awaited;
    uint64_t pushed = 0, demanded = 0, done = 0;
    bool closed = false;
};
