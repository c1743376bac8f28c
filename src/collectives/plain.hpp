#pragma once

// Plain collectives: those with one input and one output, which hold the message or a part of it.

#include "collectives/description.hpp"
#include "protocol/internode/steps.hpp"

namespace ub::detail {

struct PlainArguments {
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;  ///< Of one part, where there are parts. Or rows.
  DataType type{};
  CallOptions options{};
  int root = 0;
  std::size_t hidden = 0;                 ///< The elements of a row.
  std::span<const std::size_t> counts{};  ///< Of each rank's part, where the size is `counts`.
};

/// One for each rank, of parts that follow each other in a buffer. `name` is the argument's.
Support judge_counts(std::string_view name, std::span<const std::size_t> counts, DataType type,
                     int ranks);
/// A message of `parts` times `count` elements.
Support judge_count(std::size_t count, DataType type, std::size_t parts = 1);

Support check_plain(const Traits& traits, const PlainArguments& arguments, int ranks);
Partition set_plain_sizes(const Traits& traits, Call& call, const PlainArguments& arguments,
                          int ranks);
Signature bind_plain(const Traits& traits, CallBuilder& builder, Call& call,
                     const PlainArguments& arguments);
Signature::Fields plain_fields(const Traits& traits, const Signature& signature);

/// The algorithm in which the busiest rank pushes the call's bytes to each peer, or gets them from
/// each, in one exchange of packets.
template <class K>
struct OneExchange {
  using Kernel = K;
  static Estimate estimate(const Call& call, int ranks) {
    return Estimate::by_packets({(ranks - 1) * call.bytes, 1}, call.bytes);
  }
  static void plan(Call& call, const Planner& planner) {
    call.plan = planner.by_packets(call.bytes);
  }
};

/// The two-shot algorithm in which each rank's part crosses a link whole.
template <class K>
struct TwoShotOfParts {
  using Kernel = K;
  static Estimate estimate(const Call& call, int ranks) {
    return Estimate::in_two_shots({(ranks - 1) * call.bytes, trips_to_move_once});
  }
  static void plan(Call& call, const Planner& planner) {
    call.plan = planner.in_two_shots(call.bytes, Slicer::among(1));
  }
};

/// All of the Description `C` that follows from its traits. The family of `P` fills in its own
/// members, in an overload of `set_own_sizes`.
template <class C, class P>
struct Plain {  // NOLINT(bugprone-crtp-constructor-accessibility): it has only static members
  using Arguments = PlainArguments;
  using Parameters = P;
  using KernelAcrossNodes = InternodeKernel<PlainResults>;

  static Support check(const Arguments& arguments, int ranks) {
    return check_plain(C::traits, arguments, ranks);
  }
  static Partition set_sizes(P& call, const Arguments& arguments, int rank, int ranks) {
    const Partition partition = set_plain_sizes(C::traits, call, arguments, ranks);
    set_own_sizes(call, C::traits, partition, rank, ranks);
    return partition;
  }
  static Signature bind(CallBuilder& builder, P& call, const Arguments& arguments) {
    return bind_plain(C::traits, builder, call, arguments);
  }
  static Signature::Fields fields_of(const Signature& signature) {
    return plain_fields(C::traits, signature);
  }
};

}  // namespace ub::detail
