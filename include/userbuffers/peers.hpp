#pragma once

// For the user's own cross-rank kernels. Under nvcc all of this is device code too.

#include <cstddef>
#include <cstdint>

#include <userbuffers/error.hpp>
#include <userbuffers/wait_loop.hpp>

#ifdef __CUDACC__
#include <cuda/atomic>
#define USERBUFFERS_HOST_DEVICE __host__ __device__
#else
#define USERBUFFERS_HOST_DEVICE
#endif

#ifndef __CUDA_ARCH__
#include <atomic>
#include <chrono>
#include <thread>
#endif

namespace ub {

namespace detail {
struct BarrierFlags;
struct BarrierMailbox;
}  // namespace detail

/// Every rank's part of a shared region, as this rank has them mapped. A kernel takes it by value.
struct Peers {
  static constexpr int max_ranks = 16;
  static constexpr int max_blocks = 256;

  int rank;
  int world_size;
  void* data[max_ranks];        ///< The pointer that each rank shared.
  std::size_t size[max_ranks];  ///< The bytes from there to the end of its region.

  template <class T>
  [[nodiscard]] USERBUFFERS_HOST_DEVICE T* at(int peer) const {
    return static_cast<T*>(data[peer]);
  }

  /// Meets the block of the same index on every rank. What each wrote before is visible to all
  /// after. On CUDA every thread of the block calls it, and the grid has up to `max_blocks` blocks,
  /// all resident at once. On the host a rank is one thread. Kernels that use the same shared
  /// region run one at a time.
  ///
  /// False if a rank has timed out or gone, or the manager fails while it waits, and from then on.
  /// The peers' data is then not to be trusted: return, and SharedRegion::synchronize throws the
  /// cause.
  [[nodiscard]] USERBUFFERS_HOST_DEVICE bool barrier() const;

  /// The library's own.
  struct Internal {
    detail::BarrierFlags* flags[max_ranks];
    detail::BarrierMailbox* mailbox;
    std::uint64_t* manager_failed;
    std::uint64_t reserved[6];
  } internal;
};

namespace detail {

/// In each rank's memory. Peers only store to it.
struct BarrierFlags {
  std::uint64_t error;  ///< 0, or a `barrier_fault`. It stays until a recovery.
  std::uint64_t passed[Peers::max_blocks];
  std::uint64_t arrivals[Peers::max_blocks][Peers::max_ranks];
};

/// In host memory, which a kernel reads only after a long wait.
struct BarrierMailbox {
  std::uint64_t gone;    ///< A bit for each rank that has died or left.
  std::uint64_t stop;    ///< The manager has failed.
  std::uint64_t report;  ///< The fault for which a kernel gave up.
  /// The clock of time-outs. It stands still while the process is suspended.
  std::uint64_t running_nanoseconds;
  std::uint64_t timeout_nanoseconds;  ///< The time-out, and a tick of that clock.
};

USERBUFFERS_HOST_DEVICE constexpr std::uint64_t barrier_fault(ErrorCode code, int culprit) {
  return static_cast<std::uint64_t>(code) | static_cast<std::uint64_t>(culprit) << 32;
}

#ifdef __CUDA_ARCH__

namespace order = cuda::std;
using SharedWord = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>;

/// The caller's place in its grid.
struct Worker {
  unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  int thread =
      static_cast<int>(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z));
  int threads = static_cast<int>(blockDim.x * blockDim.y * blockDim.z);

  /// A barrier of the block.
  __device__ static bool all(bool value) { return __syncthreads_and(value ? 1 : 0) != 0; }
  __device__ static void fence() {
    cuda::atomic_thread_fence(order::memory_order_acq_rel, cuda::thread_scope_system);
  }
  __device__ static void rest(bool for_long) {
    if (for_long) __nanosleep(100'000);
  }
  __device__ static std::uint64_t nanoseconds() {
    std::uint64_t time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }
};

#else

namespace order = std;
using SharedWord = std::atomic_ref<std::uint64_t>;

struct Worker {
  unsigned block = 0;
  int thread = 0;
  int threads = 1;

  static bool all(bool value) { return value; }
  static void fence() {
#ifndef __SANITIZE_THREAD__
    std::atomic_thread_fence(std::memory_order_acq_rel);
#endif
  }
  static void rest(bool for_long) {
    for_long ? std::this_thread::sleep_for(std::chrono::microseconds(50))
             : std::this_thread::yield();
  }
  static std::uint64_t nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

#endif

/// Gives 0 once `flag` has reached `count`, or the fault for which it never will.
USERBUFFERS_HOST_DEVICE inline std::uint64_t await_arrival(const Peers& peers, int peer,
                                                           std::uint64_t& flag,
                                                           std::uint64_t count) {
  const Peers::Internal& internal = peers.internal;
  const auto read = [](std::uint64_t& word) {
    return SharedWord(word).load(order::memory_order_acquire);
  };
  std::uint64_t deadline = 0;  // By the mailbox's clock.
  std::uint64_t fault = 0;
  bool is_stuck = false;
  const auto judge = [&](WaitState state, unsigned missing) {
    if (fault == 0) fault = read(internal.flags[peers.rank]->error);
    is_stuck = Worker::nanoseconds() > state.since + 500'000;
    if (is_stuck && fault == 0) {
      const std::uint64_t now = read(internal.mailbox->running_nanoseconds);
      if (deadline == 0) deadline = now + read(internal.mailbox->timeout_nanoseconds);
      if (read(internal.mailbox->stop) != 0) {
        fault = barrier_fault(ErrorCode::aborted, peers.rank);
      } else if ((read(internal.mailbox->gone) & missing) != 0) {
        fault = barrier_fault(ErrorCode::peer_lost, peer);
      } else if (now > deadline) {
        fault = barrier_fault(ErrorCode::timeout, peer);
      }
    }
    return state.after_judgement(fault != 0, missing, 1);
  };
  const bool has_arrived = wait_for_ranks(
      {1, 0, Worker::nanoseconds()}, [&] { return read(flag) < count ? 1U << peer : 0U; }, judge,
      [&] { Worker::rest(is_stuck); });
  return has_arrived ? 0 : fault;
}

/// Tells every rank before the caller may return and let its data be overwritten.
USERBUFFERS_HOST_DEVICE inline void give_up_barrier(const Peers& peers, std::uint64_t fault) {
  for (int peer = 0; peer < peers.world_size; ++peer) {
    SharedWord(peers.internal.flags[peer]->error).store(fault, order::memory_order_relaxed);
  }
  SharedWord(peers.internal.mailbox->report).store(fault, order::memory_order_relaxed);
  SharedWord(*peers.internal.manager_failed).store(1, order::memory_order_release);
  Worker::fence();
}

}  // namespace detail

USERBUFFERS_HOST_DEVICE inline bool Peers::barrier() const {
  using namespace detail;
  const Worker me{};
  BarrierFlags& own = *internal.flags[rank];
  const auto error = [&] { return SharedWord(own.error).load(order::memory_order_relaxed); };
  std::uint64_t fault =
      me.block < max_blocks ? 0 : barrier_fault(ErrorCode::invalid_argument, rank);
  std::uint64_t count = 0;

  // The block's barrier puts all of its accesses before the release, and the last one puts them
  // after the acquire. The fence also keeps its loads before the second look at the error word.
  Worker::all(true);
  if (fault == 0 && me.thread < world_size) fault = error();
  if (fault == 0 && me.thread < world_size) {
    count = own.passed[me.block] + 1;
    Worker::fence();
    for (int peer = me.thread; peer < world_size; peer += me.threads) {
      SharedWord(internal.flags[peer]->arrivals[me.block][rank])
          .store(count, order::memory_order_release);
    }
    for (int peer = me.thread; peer < world_size && fault == 0; peer += me.threads) {
      fault = await_arrival(*this, peer, own.arrivals[me.block][peer], count);
    }
    // A peer may have arrived at an earlier barrier, given up, and reused its memory.
    if (fault == 0) fault = error();
  }
  if (fault != 0 && me.thread < world_size) give_up_barrier(*this, fault);
  const bool passed = Worker::all(fault == 0);
  if (passed && me.thread == 0) own.passed[me.block] = count;
  return passed;
}

}  // namespace ub
