#pragma once

// What the tests of the C interface share.

#include <userbuffers/userbuffers.h>

#include "support/guarded.hpp"
#include "support/worlds.hpp"

namespace ub::test {

inline void ok(ub_status status) {
  if (status != UB_SUCCESS) throw Error(static_cast<ErrorCode>(status), ub_last_error());
}

inline testing::AssertionResult refused(ub_status status, ub_status code,
                                        std::initializer_list<std::string> words) {
  return fails([&] { ok(status); }, static_cast<ErrorCode>(code), words);
}

template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

inline ub_manager_options options_for(Backend backend) {
  auto options = sized<ub_manager_options>();
  options.backend = backend == Backend::cuda ? UB_BACKEND_CUDA : UB_BACKEND_HOST;
  options.heap_size = 8 << 20;
  options.device = "local-rank";
  options.timeout_ms = 30'000;
  return options;
}

/// `inner` outlives the result.
inline ub_bootstrap over(Bootstrap& inner) {
  return {sizeof(ub_bootstrap),
          inner.rank(),
          inner.world_size(),
          [](void* context, const void* mine, void* all, size_t bytes, int64_t timeout_ms) {
            const Bootstrap& bootstrap = *static_cast<Bootstrap*>(context);
            const auto error = error_from([&] {
              bootstrap.all_gather()({static_cast<const std::byte*>(mine), bytes},
                                     {static_cast<std::byte*>(all), bytes * bootstrap.world_size()},
                                     std::chrono::milliseconds(timeout_ms));
            });
            return error ? static_cast<int>(error->code()) : 0;
          },
          &inner,
          nullptr,
          nullptr};
}

/// A rank with a manager and a communicator, as C sees them.
struct CRank {
  explicit CRank(const Rank& own) : rank(own), manager(own.manager()), object(manager) {}

  /// A buffer of the heap that holds `values`.
  [[nodiscard]] Guarded buffer(const std::vector<double>& values, DataType type = DataType::f32) {
    const Bytes contents = encoded(type, values);
    Guarded made(rank, manager, contents.size());
    made.load(contents);
    return made;
  }

  /// The status of a barrier that has run to its end.
  [[nodiscard]] ub_status meet() const {
    const ub_status status = ub_barrier(comm, stream, nullptr);
    return status != UB_SUCCESS ? status : ub_communicator_synchronize(comm, stream);
  }

  const Rank& rank;
  UserBuffersManager manager;
  Communicator object;
  ub_communicator* comm = reinterpret_cast<ub_communicator*>(&object);
  ub_stream stream = rank.stream().handle();
};

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

inline Bytes floats(const std::vector<double>& values) { return encoded(DataType::f32, values); }

/// On a pair of ranks: `call` is refused with `words` in its error. The ranks carry on if both made
/// it, and their next call names the refusal if only rank 1 did.
inline void expect_counted_refusal(const Rank& rank,
                                   const std::function<ub_status(const CRank&)>& call,
                                   const std::string& words) {
  const CRank c(rank);
  EXPECT_TRUE(refused(call(c), UB_ERROR_INVALID_ARGUMENT, {words}));
  ok(c.meet());
  rank.barrier();
  if (rank.is_last()) {
    EXPECT_EQ(call(c), UB_ERROR_INVALID_ARGUMENT);
  }
  EXPECT_TRUE(refused(c.meet(), UB_ERROR_MISMATCH, {"rank 1 refused a call", words}));
  rank.barrier();
}

}  // namespace ub::test
