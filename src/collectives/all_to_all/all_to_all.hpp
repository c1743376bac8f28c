#pragma once

// Each rank has a part for every rank. The parts travel as messages, through the FIFOs.

#include <span>

#include "collectives/plain.hpp"
#include "protocol/fifo/collective.hpp"
#include "protocol/fifo/messages.hpp"

namespace ub::detail {

template <class V, class Block>
using AllToAllFlow = MessageFlow<Block>;
using AllToAllKernel = FifoKernel<OneVariant<MessageCall>, AllToAllFlow>;

namespace collective {

/// With a count for each pair of ranks, which only those two know.
struct AllToAllV {
  static constexpr Traits traits{.name = "all_to_all_v",
                                 .tuning_key = "",
                                 .input = Holds::per_peer,
                                 .output = Holds::per_peer,
                                 .size = Size::counts};

  struct Arguments {
    const void* input = nullptr;
    std::span<const std::size_t> send_counts;
    void* output = nullptr;
    std::span<const std::size_t> recv_counts;
    DataType type{};
    CallOptions options{};
  };
  using Parameters = MessageCall;
  using Kernel = AllToAllKernel;

  static Support check(const Arguments& arguments, int ranks);
  static Signature bind(CallBuilder& builder, MessageCall& call, const Arguments& arguments);
  static Signature::Fields fields_of(const Signature& signature) {
    return {{"count", std::to_string(signature.count)}};
  }
};

/// With equal parts.
struct AllToAll {
  static constexpr Traits traits{.name = "all_to_all",
                                 .tuning_key = "",
                                 .id = Collective::all_to_all,
                                 .input = Holds::per_peer,
                                 .output = Holds::per_peer};

  using Arguments = PlainArguments;
  using Parameters = MessageCall;
  using Kernel = AllToAllKernel;

  static Support check(const Arguments& arguments, int ranks) {
    return check_plain(traits, arguments, ranks);
  }
  static Signature bind(CallBuilder& builder, MessageCall& call, const Arguments& arguments);
  static Signature::Fields fields_of(const Signature& signature) {
    return AllToAllV::fields_of(signature);
  }
};

}  // namespace collective
}  // namespace ub::detail
