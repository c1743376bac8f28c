#pragma once

// Header-only, so that the library links no MPI and works with whichever the program uses.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <userbuffers/bootstrap.hpp>
#include <userbuffers/error.hpp>

namespace ub {
namespace detail {

inline void check_mpi(int result, const char* call) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw Error(ErrorCode::system, std::string(call) + " failed: " + text.data());
}

inline bool mpi_is_running() noexcept {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

/// All-gathers on a duplicate of the user's communicator, with a deadline.
class MpiGather {
 public:
  explicit MpiGather(MPI_Comm parent) : parent_(parent) {}
  MpiGather(const MpiGather&) = delete;
  MpiGather& operator=(const MpiGather&) = delete;

  ~MpiGather() {
    if (in_flight_) {
      // MPI cannot cancel a collective, and may yet write to these.
      [[maybe_unused]] const State* abandoned = state_.release();
    } else if (state_->comm != MPI_COMM_NULL && mpi_is_running() && thread_may_call_mpi()) {
      MPI_Comm_free(&state_->comm);
    }
  }

  void gather(std::span<const std::byte> mine, std::span<std::byte> all,
              std::chrono::milliseconds timeout) {
    if (!mpi_is_running()) throw Error(ErrorCode::invalid_state, "MPI has been finalized");
    if (in_flight_) throw Error(ErrorCode::invalid_state, "an earlier MPI exchange never finished");
    if (state_->comm == MPI_COMM_NULL) {
      check_mpi(MPI_Comm_idup(parent_, &state_->comm, &state_->request), "MPI_Comm_idup");
      finish(timeout);
      check_mpi(MPI_Comm_set_errhandler(state_->comm, MPI_ERRORS_RETURN),
                "MPI_Comm_set_errhandler");
    }
    state_->mine.assign(mine.begin(), mine.end());
    state_->all.resize(all.size());
    const int bytes = static_cast<int>(mine.size());
    check_mpi(MPI_Iallgather(state_->mine.data(), bytes, MPI_BYTE, state_->all.data(), bytes,
                             MPI_BYTE, state_->comm, &state_->request),
              "MPI_Iallgather");
    finish(timeout);
    std::copy(state_->all.begin(), state_->all.end(), all.begin());
  }

 private:
  struct State {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Request request = MPI_REQUEST_NULL;
    std::vector<std::byte> mine;
    std::vector<std::byte> all;
  };

  static bool thread_may_call_mpi() noexcept {
    int level = 0;
    int is_main = 0;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&is_main);
    return is_main != 0 || level == MPI_THREAD_MULTIPLE;
  }

  void finish(std::chrono::milliseconds timeout) {
    in_flight_ = true;
    const auto start = std::chrono::steady_clock::now();
    for (;;) {
      int done = 0;
      check_mpi(MPI_Test(&state_->request, &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0) break;
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > timeout) {
        throw Error(ErrorCode::timeout,
                    "not every MPI rank arrived within " + std::to_string(timeout.count()) + " ms");
      }
      if (waited < std::chrono::milliseconds(2)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
    in_flight_ = false;
  }

  MPI_Comm parent_;
  std::unique_ptr<State> state_ = std::make_unique<State>();
  bool in_flight_ = false;
};

}  // namespace detail

/// A bootstrap over the ranks of `comm`. Local. The first manager made from it duplicates `comm`,
/// which may be freed after that. MPI is called inside set-up calls, on their thread, and to free
/// the duplicate when the last manager ends, if that thread may call it.
[[nodiscard]] inline Bootstrap mpi_bootstrap(MPI_Comm comm) {
  if (!detail::mpi_is_running()) {
    throw Error(ErrorCode::invalid_state,
                "mpi_bootstrap belongs between MPI_Init and MPI_Finalize");
  }
  if (comm == MPI_COMM_NULL) {
    throw Error(ErrorCode::invalid_argument, "mpi_bootstrap was given MPI_COMM_NULL");
  }
  int joins_two_groups = 0;
  detail::check_mpi(MPI_Comm_test_inter(comm, &joins_two_groups), "MPI_Comm_test_inter");
  if (joins_two_groups != 0) {
    throw Error(ErrorCode::invalid_argument, "mpi_bootstrap was given an inter-communicator");
  }
  int rank = 0;
  int size = 0;
  detail::check_mpi(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  detail::check_mpi(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  return callback_bootstrap(
      rank, size,
      [state = std::make_shared<detail::MpiGather>(comm)](auto mine, auto all, auto timeout) {
        state->gather(mine, all, timeout);
      });
}

}  // namespace ub
