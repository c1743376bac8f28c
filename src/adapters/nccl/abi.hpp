#pragma once

// The part of NCCL's binary interface that the stand-in uses. It is declared here so that the
// stand-in builds, and is tested, where there is neither CUDA nor nccl.h. A test compares the two.

#include <cstddef>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what a cudaStream_t points to
struct ncclComm;     // NOLINT(readability-identifier-naming): what an ncclComm_t points to

namespace ub::detail::stand_in {

enum class Result : int {
  success = 0,
  system_error = 2,
  invalid_argument = 4,
  invalid_usage = 5,
  remote_error = 6,
  in_progress = 7,
};

constexpr bool is_error(Result result) {
  return result != Result::success && result != Result::in_progress;
}

struct UniqueId {
  std::byte bytes[128];
};

/// How an ncclConfig_t starts. One of a release before 2.29 ends before `graph_usage_mode`.
struct CommConfig {
  std::size_t size;
  std::byte others[72];
  int graph_usage_mode;
};

/// How every ncclCollConfig_t starts. It has `size` bytes in all.
struct CallConfig {
  std::size_t size;
  unsigned magic;
  unsigned version;
  void* vendor_options;
  int block_limits[4];
  const char* algorithms;
};

inline constexpr unsigned config_magic = 0xcafebeef;
inline constexpr int no_color = -1;
inline constexpr int shrink_abort = 1;
inline constexpr int suspend_memory = 1;
inline constexpr std::size_t window_alignment = 4096;
inline constexpr const char* nccl_library = "libnccl.so.2";

}  // namespace ub::detail::stand_in

// Calls X(name, parameters, arguments) for each function that the stand-in takes over. Every other
// symbol of NCCL binds as it would without `ub-run`.
// clang-format off
#define UB_NCCL_FUNCTIONS(X)                                                                       \
  UB_NCCL_COLLECTIVE(X, AllReduce, (int op,), (op,))                                               \
  UB_NCCL_COLLECTIVE(X, ReduceScatter, (int op,), (op,))                                           \
  UB_NCCL_COLLECTIVE(X, Reduce, (int op, int root,), (op, root,))                                  \
  UB_NCCL_COLLECTIVE(X, AllGather, (), ())                                                         \
  UB_NCCL_COLLECTIVE(X, AlltoAll, (), ())                                                          \
  UB_NCCL_COLLECTIVE(X, Broadcast, (int root,), (root,))                                           \
  UB_NCCL_COLLECTIVE(X, Gather, (int root,), (root,))                                              \
  UB_NCCL_COLLECTIVE(X, Scatter, (int root,), (root,))                                             \
  X(Bcast, (void* data, std::size_t count, int type, int root, ncclComm* comm,                     \
            CUstream_st* stream), (data, count, type, root, comm, stream))                         \
  X(Send, (const void* data, std::size_t count, int type, int peer, ncclComm* comm,                \
           CUstream_st* stream), (data, count, type, peer, comm, stream))                          \
  X(Recv, (void* data, std::size_t count, int type, int peer, ncclComm* comm,                      \
           CUstream_st* stream), (data, count, type, peer, comm, stream))                          \
  X(PutSignal, (const void* data, std::size_t count, int type, int peer, void* window,             \
                std::size_t offset, int signal, int context, unsigned flags, ncclComm* comm,       \
                CUstream_st* stream),                                                              \
    (data, count, type, peer, window, offset, signal, context, flags, comm, stream))               \
  X(Signal, (int peer, int signal, int context, unsigned flags, ncclComm* comm,                    \
             CUstream_st* stream), (peer, signal, context, flags, comm, stream))                   \
  X(WaitSignal, (int count, void* signals, ncclComm* comm, CUstream_st* stream),                   \
    (count, signals, comm, stream))                                                                \
  X(RedOpCreatePreMulSum, (int* op, void* scalar, int type, int residence, ncclComm* comm),        \
    (op, scalar, type, residence, comm))                                                           \
  X(RedOpDestroy, (int op, ncclComm* comm), (op, comm))                                            \
  X(GroupStart, (), ())                                                                            \
  X(GroupEnd, (), ())                                                                              \
  X(GroupSimulateEnd, (void* estimate), (estimate))                                                \
  X(CommInitRank, (ncclComm** comm, int size, UniqueId id, int rank), (comm, size, id, rank))      \
  X(CommInitRankConfig, (ncclComm** comm, int size, UniqueId id, int rank, void* config),          \
    (comm, size, id, rank, config))                                                                \
  X(CommInitRankScalable, (ncclComm** comm, int size, int rank, int id_count, UniqueId* ids,       \
                           void* config), (comm, size, rank, id_count, ids, config))               \
  X(CommInitAll, (ncclComm** comms, int size, const int* devices), (comms, size, devices))         \
  X(CommSplit, (ncclComm* comm, int color, int key, ncclComm** child, void* config),               \
    (comm, color, key, child, config))                                                             \
  X(CommShrink, (ncclComm* comm, int* excluded, int count, ncclComm** child, void* config,         \
                 int flags), (comm, excluded, count, child, config, flags))                        \
  X(CommFinalize, (ncclComm* comm), (comm))                                                        \
  X(CommDestroy, (ncclComm* comm), (comm))                                                         \
  X(CommAbort, (ncclComm* comm), (comm))                                                           \
  X(CommRevoke, (ncclComm* comm, int flags), (comm, flags))                                        \
  X(CommSuspend, (ncclComm* comm, int flags), (comm, flags))                                       \
  X(CommResume, (ncclComm* comm), (comm))                                                          \
  X(CommGetAsyncError, (ncclComm* comm, Result* state), (comm, state))                             \
  X(MemAlloc, (void** data, std::size_t bytes), (data, bytes))                                     \
  X(MemFree, (void* data), (data))                                                                 \
  X(CommRegister, (ncclComm* comm, void* data, std::size_t bytes, void** handle),                  \
    (comm, data, bytes, handle))                                                                   \
  X(CommDeregister, (ncclComm* comm, void* handle), (comm, handle))                                \
  X(CommWindowDeregister, (ncclComm* comm, void* window), (comm, window))                          \
  X(CommWindowRegister, (ncclComm* comm, void* data, std::size_t bytes, void** window, int flags), \
    (comm, data, bytes, window, flags))

// A collective, and its form with a config. `own` has the parameters that follow the type.
#define UB_NCCL_COLLECTIVE(X, name, own, names)                                                    \
  X(name, (const void* input, void* output, std::size_t count, int type, UB_NCCL_ALL own           \
           ncclComm* comm, CUstream_st* stream),                                                   \
    (input, output, count, type, UB_NCCL_ALL names comm, stream))                                  \
  X(name##Config, (const void* input, void* output, std::size_t count, int type, UB_NCCL_ALL own   \
                   ncclComm* comm, CUstream_st* stream, const CallConfig* config),                 \
    (input, output, count, type, UB_NCCL_ALL names comm, stream, config))
#define UB_NCCL_ALL(...) __VA_ARGS__
// clang-format on
