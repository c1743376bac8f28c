#include "collectives/all_to_all/all_to_all.hpp"

#include <array>
#include <bit>
#include <numeric>

#include "collectives/checks.hpp"
#include "collectives/list.hpp"
#include "collectives/messages.hpp"

namespace ub::detail::collective {
namespace {

/// Makes a message of each part, and gives what all ranks must agree on beside the counts.
Signature bind_parts(Operation operation, CallBuilder& builder, MessageCall& call,
                     const AllToAllV::Arguments& arguments) {
  const auto& [input, send_counts, output, recv_counts, type, options] = arguments;
  const auto bytes_of = [element = type](std::span<const std::size_t> counts) {
    return size_in_bytes(element, std::reduce(counts.begin(), counts.end()));
  };
  const Buffer from{"the input", input, bytes_of(send_counts)};
  const Buffer to{"the output", output, bytes_of(recv_counts)};
  check_address(from);
  check_address(to);
  check_overlap(from, to, std::nullopt);  // What arrives could overwrite what has not yet left.
  builder.attach(slot::input, from, Reach::peers);
  builder.attach(slot::output, to, Reach::own);

  const Signature signature{.operation = operation, .type = type, .options = options};
  const Word location = call.header[field::signature + slot::input];
  for (int end = 0; end < 2 * call.fifos.ranks; ++end) {
    const int rank = call.fifos.rank_at[peer_at(end)];
    const auto counts = is_sending(end) ? send_counts : recv_counts;
    const std::size_t offset = bytes_of(counts.first(rank));
    const Buffer part{"", (is_sending(end) ? from : to).pointer() + offset,
                      size_in_bytes(type, counts[rank])};
    Signature of_part = signature;
    of_part.count = counts[rank];
    call.listed[end] =
        message_at(end, call.team, part, location == staged ? staged : location + offset, of_part);
    call.firsts[end + 1] = end + 1;
    call.awaited[end] = 1;
  }
  return signature;
}

}  // namespace

Support AllToAllV::check(const Arguments& arguments, int ranks) {
  if (Support op = judge_no_op(arguments.options); !op) return op;
  const Support sends = judge_counts("send counts", arguments.send_counts, arguments.type, ranks);
  return sends ? judge_counts("receive counts", arguments.recv_counts, arguments.type, ranks)
               : sends;
}

Signature AllToAllV::bind(CallBuilder& builder, MessageCall& call, const Arguments& arguments) {
  return bind_parts(operation_of<AllToAllV>, builder, call, arguments);
}

Signature AllToAll::AcrossNodes::bind(CallBuilder& builder, MessageCall& call,
                                      const Arguments& arguments) {
  std::array<std::size_t, max_world_ranks> all{};
  all.fill(arguments.count);
  const auto counts = std::span(all).first(call.fifos.ranks);
  Signature signature = bind_parts(
      operation_of<AllToAll>, builder, call,
      {arguments.input, counts, arguments.output, counts, arguments.type, arguments.options});
  signature.count = arguments.count;
  signature.extra = std::bit_cast<Word>(arguments.options.scale);
  return signature;
}

}  // namespace ub::detail::collective
