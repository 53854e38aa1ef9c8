// Stands in for non-blocking NCCL communicators, between threads or processes of one machine.
//
// It is as strict as NCCL may be: a send lasts until its receive runs, sizes must match, and work
// reaches the stream only after the caller has polled. EMULATOR_NCCL_FAULT=stall or =error makes
// every transfer of rank 1 hang or fail.
#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <random>

#include "block.h"
#include "stream.h"

using emulator::die;
using std::string;

namespace {

// What two ranks say to each other in one group.
struct Dialogue {
    // What each sends, in words. Both sides must have the same idea of it.
    string my_plan, their_plan;
    std::vector<std::pair<const char*, size_t>> sends;
    std::vector<std::pair<char*, size_t>> receives;
};

struct Group {
    ncclComm* comm = nullptr;
    cudaStream_t stream;
    std::map<int, Dialogue> dialogues;
    std::vector<std::function<void()>> afterwards;
};

thread_local std::unique_ptr<Group> group;

}  // namespace

struct ncclComm {
    int rank, size;
    CUctx_st* context;
    // A socket to each rank but itself.
    std::map<int, int> peers;
    std::thread connector;
    std::atomic<ncclResult_t> state = ncclInProgress;
    std::atomic<bool> aborted = false;
    std::shared_ptr<Group> deferred;
    std::pair<std::shared_ptr<CUstream_st>, uint64_t> last;

    // Waits a moment for the sockets, and tells whether to go on.
    bool pause(std::vector<pollfd> sockets) {
        poll(sockets.data(), sockets.size(), 2);
        return !aborted;
    }

    ncclResult_t connect_all(const string& id) {
        const auto address = [&](int rank) {
            sockaddr_un name = {AF_UNIX, {}};
            (id + "-" + std::to_string(rank)).copy(name.sun_path + 1, sizeof name.sun_path - 1);
            return name;
        };
        const auto open = [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };
        const int door = peers[rank] = open(), me[2] = {rank, context->gpu};
        const sockaddr_un own = address(rank);
        if (bind(door, (const sockaddr*)&own, sizeof own) != 0 || listen(door, size) != 0) return ncclSystemError;
        for (int peer = 0; peer < rank; ++peer) {
            const sockaddr_un theirs = address(peer);
            for (peers[peer] = open(); connect(peers[peer], (const sockaddr*)&theirs, sizeof theirs) != 0;) {
                if (!pause({})) return ncclInternalError;
            }
            send(peers[peer], me, sizeof me, MSG_NOSIGNAL);
        }
        while (peers.size() < size_t(size)) {
            pollfd knock = {door, POLLIN, 0};
            if (aborted) return ncclInternalError;
            if (poll(&knock, 1, 2) <= 0) continue;
            int them[2], peer = accept4(door, nullptr, nullptr, SOCK_CLOEXEC);
            if (recv(peer, them, sizeof them, MSG_WAITALL) != sizeof them) return ncclRemoteError;
            peers[them[0]] = peer;
            if (them[1] == context->gpu) return ncclInvalidUsage;
        }
        return ncclSuccess;
    }

    ncclResult_t transfer(Group& group) {
        const char* fault = rank == 1 ? getenv("EMULATOR_NCCL_FAULT") : nullptr;
        while (fault && !strcmp(fault, "stall") && pause({})) {}
        if (fault) return ncclSystemError;
        constexpr size_t HEAD = sizeof(size_t);
        const auto head = [](const string& first, const string& second) {
            const size_t hash = std::hash<string>()(first + "|" + second);
            return string((const char*)&hash, HEAD);
        };
        struct Progress {
            string out, in;
            size_t sent = 0, got = 0;
        };
        std::map<int, Progress> progress;
        for (auto& [peer, dialogue] : group.dialogues) {
            Progress& with = progress[peer] = {head(dialogue.my_plan, dialogue.their_plan), string(HEAD, 0)};
            for (auto [from, bytes] : dialogue.sends) with.out.append(from, bytes);
            for (auto [to, bytes] : dialogue.receives) with.in.append(bytes, 0);
            if (peer == rank) with.in = with.out, with.sent = with.got = with.out.size();
        }
        for (std::vector<pollfd> busy;; busy.clear()) {
            for (auto& [peer, with] : progress) {
                const int socket = peers[peer], flags = MSG_DONTWAIT | MSG_NOSIGNAL;
                const auto advance = [](size_t& done, ssize_t more) { return done += std::max<ssize_t>(more, 0), more > 0 || (more < 0 && errno == EAGAIN); };
                if (with.sent < with.out.size() && !advance(with.sent, send(socket, &with.out[with.sent], with.out.size() - with.sent, flags))) return ncclRemoteError;
                if (with.got < with.in.size() && !advance(with.got, recv(socket, &with.in[with.got], with.in.size() - with.got, flags))) return ncclRemoteError;
                const Dialogue& dialogue = group.dialogues[peer];
                if (with.got >= HEAD && with.in.compare(0, HEAD, head(dialogue.their_plan, dialogue.my_plan)) != 0) return ncclInvalidUsage;
                const short events = (with.sent < with.out.size() ? POLLOUT : 0) | (with.got < with.in.size() ? POLLIN : 0);
                if (events) busy.push_back({socket, events, 0});
            }
            if (busy.empty()) break;
            if (!pause(busy)) return ncclInternalError;
        }
        for (auto& [peer, dialogue] : group.dialogues) {
            size_t at = HEAD;
            for (auto [to, bytes] : dialogue.receives) at += progress[peer].in.copy(to, bytes, at);
        }
        for (auto& step : group.afterwards) step();
        return ncclSuccess;
    }
};

namespace {

Dialogue& dialogue(int peer, size_t bytes, ncclComm* comm, cudaStream_t stream) {
    if (!group || (group->comm && (group->comm != comm || group->stream != stream))) die("only groups on one communicator and stream are emulated");
    if (comm->state == ncclInProgress || comm->deferred) die("a call on a communicator that is not ready");
    if (stream->context != comm->context) die("the stream is not on the communicator's GPU");
    if (peer < 0 || peer >= comm->size || bytes == 0) die("a peer out of range, or an empty transfer");
    group->comm = comm;
    group->stream = stream;
    return group->dialogues[peer];
}

void add_send(const string& what, const void* from, size_t bytes, int peer, ncclComm* comm, cudaStream_t stream) {
    Dialogue& with = dialogue(peer, bytes, comm, stream);
    with.my_plan += what + std::to_string(bytes);
    with.sends.push_back({(const char*)from, bytes});
}

void add_receive(const string& what, void* to, size_t bytes, int peer, ncclComm* comm, cudaStream_t stream) {
    Dialogue& with = dialogue(peer, bytes, comm, stream);
    with.their_plan += what + std::to_string(bytes);
    with.receives.push_back({(char*)to, bytes});
}

template <class Use> auto with_type(ncclDataType_t type, Use use) {
    switch (type) {
    case ncclUint8: return use(uint8_t());
    case ncclUint32: return use(uint32_t());
    case ncclInt32: return use(int32_t());
    case ncclInt64: return use(int64_t());
    case ncclFloat32: return use(float());
    case ncclFloat64: return use(double());
    default: die("this data type is not emulated");
    }
}

size_t size_of(size_t count, ncclDataType_t type) {
    return with_type(type, [&](auto element) { return count * sizeof element; });
}

// To every rank if `root` is negative.
ncclResult_t reduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm* comm, cudaStream_t stream) {
    const size_t bytes = size_of(count, type), size = comm->size;
    const string what = "reduce " + std::to_string(type) + " " + std::to_string(op) + " ";
    for (int peer = 0; peer < comm->size; ++peer) {
        if (root < 0 || peer == root) add_send(what, input, bytes, peer, comm, stream);
    }
    if (root >= 0 && root != comm->rank) return ncclSuccess;
    const auto terms = std::make_shared<std::vector<char>>(size * bytes);
    for (size_t peer = 0; peer < size; ++peer) add_receive(what, &(*terms)[peer * bytes], bytes, peer, comm, stream);
    group->afterwards.push_back([=] {
        with_type(type, [&](auto element) {
            const auto all = (decltype(element)*)terms->data();
            for (size_t at = count; at < size * count; ++at) {
                auto &total = all[at % count], term = all[at];
                total = op == ncclSum ? total + term : op == ncclProd ? total * term : op == ncclMin ? std::min(total, term) : std::max(total, term);
            }
            memcpy(output, all, bytes);
        });
    });
    return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t error) { return error == ncclRemoteError ? "remote error" : error == ncclInvalidUsage ? "invalid usage" : "system error"; }
const char* ncclGetLastError(ncclComm_t) { return "emulated"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    snprintf(id->internal, sizeof id->internal, "emulated-nccl-%d-%u", getpid(), std::random_device()());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* created, int size, ncclUniqueId id, int rank, ncclConfig_t* given) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    memcpy(&config, given, std::min(given->size, sizeof config));
    if (config.magic != NCCL_API_MAGIC || config.version < NCCL_VERSION(2, 14, 0) || config.blocking != 0 || !emulator::context) return ncclInvalidArgument;
    ncclComm* comm = *created = new ncclComm{rank, size, emulator::context};
    comm->connector = std::thread([=] { comm->state = comm->connect_all(id.internal); });
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
    *state = comm->state;
    if (const auto group = std::move(comm->deferred)) {
        const uint64_t number = group->stream->push([=] {
            if (comm->state == ncclSuccess) comm->state = comm->transfer(*group);
        });
        comm->last = {group->stream->shared_from_this(), number};
        group->stream->demand(number);
        if (*state == ncclSuccess) *state = ncclInProgress;
    }
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->aborted = true;
    comm->connector.join();
    if (comm->last.first) comm->last.first->wait(comm->last.second);
    for (auto [peer, socket] : comm->peers) close(socket);
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return group = std::make_unique<Group>(), ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    const std::shared_ptr<Group> ended = std::move(group);
    return ended->comm ? (ended->comm->deferred = ended, ncclInProgress) : ncclSuccess;
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return add_send("send ", input, size_of(count, type), peer, comm, stream), ncclSuccess;
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return add_receive("send ", output, size_of(count, type), peer, comm, stream), ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    for (int peer = 0; root == comm->rank && peer < comm->size; ++peer) add_send("broadcast ", input, size_of(count, type), peer, comm, stream);
    return add_receive("broadcast ", output, size_of(count, type), root, comm, stream), ncclSuccess;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = size_of(count, type);
    for (int peer = 0; peer < comm->size; ++peer) {
        add_send("all-gather ", input, bytes, peer, comm, stream);
        add_receive("all-gather ", (char*)output + peer * bytes, bytes, peer, comm, stream);
    }
    return ncclSuccess;
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return reduce(input, output, count, type, op, root, comm, stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return reduce(input, output, count, type, op, -1, comm, stream);
}
