// One step of farthest point sampling. `src/local/farthest.rs` explains the tensors.
#include "../team.cuh"

// A point, by its squared distance from the samples.
struct Best {
    double squared, id, place;

    __device__ Best operator|(Best other) const {
        return other.squared > squared || (other.squared == squared && other.id < id) ? other : *this;
    }

    // The best of a block's.
    __device__ Best across() const {
        const Team team = {WARPS * LANES};
        const auto least = [](double a, double b) { return lesser(a, b); };
        const double top = -team.across(-squared, least), lowest = team.across(squared == top ? id : INFINITY, least);
        return {top, lowest, team.across(squared == top && id == lowest ? place : INFINITY, least)};
    }
};

struct Sampler {
    const double *points, *ids;
    // Each bucket's first point and then their end, each bucket's cloud, and each cloud's first bucket and then their end.
    const i64* table;
    double* state;
    i64 dim, len, buckets, clouds, samples;

    __device__ double* sides() const { return state + len; }
    __device__ double& best(int field, i64 bucket) const { return sides()[(2 * dim + field) * buckets + bucket]; }
    __device__ double* picks() const { return &best(3, 0); }

    // Of [ranks, clouds, 2 + dim] proposals.
    __device__ const double* winner(const double* proposals, i64 ranks, i64 cloud) const {
        Best best = {-INFINITY, INFINITY, 0};
        for (i64 rank = 0; rank < ranks; ++rank) {
            const i64 at = (rank * clouds + cloud) * (2 + dim);
            best = best | Best{proposals[at], proposals[at + 1], double(at)};
        }
        return proposals + i64(best.place);
    }
};

// A block for each bucket. Without proposals it measures the bucket.
struct Update {
    Sampler s;
    const double* proposals;
    i64 ranks;
    double first;

    __device__ void run() const {
        const i64 bucket = blockIdx.x, start = s.table[bucket], end = s.table[bucket + 1];
        const double* winner = proposals ? s.winner(proposals, ranks, s.table[s.buckets + 1 + bucket]) : nullptr;
        double gap = 0;
        for (i64 axis = 0; axis < s.dim; ++axis) {
            double &low = s.sides()[2 * axis * s.buckets + bucket], &high = s.sides()[(2 * axis + 1) * s.buckets + bucket];
            if (winner) {
                const double apart = fmax(fmax(0., low - winner[2 + axis]), winner[2 + axis] - high);
                gap += apart * apart;
                continue;
            }
            double own[2] = {INFINITY, INFINITY};
            for (i64 at = start + threadIdx.x; at < end; at += blockDim.x) {
                own[0] = lesser(own[0], s.points[axis * s.len + at]), own[1] = lesser(own[1], -s.points[axis * s.len + at]);
            }
            for (double& side : own) side = Team{WARPS * LANES}.across(side, [](double a, double b) { return lesser(a, b); });
            if (threadIdx.x == 0) low = own[0], high = -own[1];
        }
        if (winner && gap > s.best(0, bucket)) return;
        Best best = {-INFINITY, INFINITY, 0};
        for (i64 at = start + threadIdx.x; at < end; at += blockDim.x) {
            double squared = 0;
            for (i64 axis = 0; winner && axis < s.dim; ++axis) {
                const double apart = s.points[axis * s.len + at] - winner[2 + axis];
                squared += apart * apart;
            }
            if (winner) squared = s.ids[at] == winner[1] ? -1 : lesser(s.state[at], squared);
            else squared = s.ids[at] == first ? INFINITY : cuda::std::numeric_limits<double>::max();
            best = best | Best{s.state[at] = squared, s.ids[at], double(at)};
        }
        best = best.across();
        if (threadIdx.x == 0) s.best(0, bucket) = best.squared, s.best(1, bucket) = best.id, s.best(2, bucket) = best.place;
    }
};
KERNEL(farthest_update, Update)

// A block for each cloud notes the sample that was picked, and proposes the next.
struct Propose {
    Sampler s;
    const double* proposals;
    i64 ranks, step;
    double* output;

    __device__ void run() const {
        const i64 cloud = blockIdx.x, *firsts = s.table + 2 * s.buckets + 1;
        Best best = {-INFINITY, INFINITY, 0};
        for (i64 bucket = firsts[cloud] + threadIdx.x; bucket < firsts[cloud + 1]; bucket += blockDim.x) {
            best = best | Best{s.best(0, bucket), s.best(1, bucket), s.best(2, bucket)};
        }
        best = best.across();
        if (threadIdx.x > 0) return;
        if (proposals) s.picks()[cloud * s.samples + step] = s.winner(proposals, ranks, cloud)[1];
        double* mine = output + cloud * (2 + s.dim);
        mine[0] = best.squared, mine[1] = best.id;
        for (i64 axis = 0; axis < s.dim; ++axis) mine[2 + axis] = best.id < INFINITY ? s.points[axis * s.len + i64(best.place)] : 0;
    }
};
KERNEL(farthest_propose, Propose)
