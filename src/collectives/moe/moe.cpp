#include "collectives/moe/moe.hpp"

#include <algorithm>
#include <array>

#include "base/hash.hpp"
#include "base/limits.hpp"
#include "collectives/checks.hpp"

namespace ub::detail {
namespace {

constexpr std::size_t largest_row_bytes = 1 << 24;

/// In a signature's `count`, each member of the layout has so many bits.
constexpr int layout_bits = 24;

Word word_of(const ExpertLayout& layout) {
  return layout.capacity | static_cast<Word>(layout.experts) << layout_bits |
         static_cast<Word>(layout.top_k) << 2 * layout_bits;
}

Word member_of_layout(const Signature& signature, int index) {
  return signature.count >> index * layout_bits & ((Word{1} << layout_bits) - 1);
}

Signature::Fields layout_fields(const Signature& signature) {
  return {{"capacity", std::to_string(member_of_layout(signature, 0))},
          {"number of experts", std::to_string(member_of_layout(signature, 1))},
          {"top_k", std::to_string(member_of_layout(signature, 2))}};
}

Support judge_tokens(const ExpertLayout& layout, std::size_t tokens, const CallOptions& options) {
  if (Support op = judge_no_op(options); !op) return op;
  if (Support support = judge_layout(layout); !support) return support;
  if (tokens <= layout.capacity) return {};
  return refuse("{} tokens are more than the capacity of {}", tokens, layout.capacity);
}

/// The first `outputs` overlap no other.
void check_buffers(std::span<const Buffer> buffers, std::size_t outputs) {
  for (const Buffer& buffer : buffers) check_address(buffer);
  for (std::size_t i = 0; i < outputs; ++i) {
    for (const Buffer& other : buffers.subspan(i + 1))
      check_overlap(buffers[i], other, std::nullopt);
  }
}

Buffer routing_buffer(const void* routing, const ExpertLayout& layout, int ranks) {
  const Buffer buffer{"the routing", routing, Routing::bytes(layout.capacity, ranks)};
  check_alignment(buffer, alignof(Routing));
  return buffer;
}

/// For a call that has its `record_bytes`.
Partition set_tokens(ExpertCall& call, const ExpertLayout& layout, std::size_t tokens) {
  call.capacity = static_cast<std::uint32_t>(layout.capacity);
  call.tokens = static_cast<std::uint32_t>(tokens);
  call.bytes = layout.capacity * call.record_bytes;
  return {};
}

void bind_routing(CallBuilder& builder, ExpertCall& call, const ExpertLayout& layout,
                  const Buffer& routing) {
  const int ranks = builder.nodes().world_size();
  std::byte* start = builder.attach_own(routing);
  call.routing = reinterpret_cast<Routing*>(start);
  call.targets = reinterpret_cast<std::uint32_t*>(start + Routing::targets_offset(ranks));
  call.filled =
      reinterpret_cast<std::uint8_t*>(start + Routing::filled_offset(layout.capacity, ranks));
  const std::array<Word, 3> identity{builder.communicator(),
                                     static_cast<Word>(builder.nodes().rank()), word_of(layout)};
  call.identity = stable_hash(std::as_bytes(std::span(identity)));
}

Payload column_of(const DispatchArguments& arguments, int index) {
  if (index != 0) return arguments.payloads[index - 1];
  return {arguments.expert_ids, arguments.received_ids,
          size_in_bytes(arguments.id_type, arguments.layout.top_k)};
}

}  // namespace

void plan_record_packets(ExpertCall& call, const Planner& planner, std::size_t packet_bytes) {
  call.plan = planner.by_packets(packet_bytes);
  call.span_bytes = sizeof(Word) * (planner.sizing.backend == Backend::cuda ? warp_threads : 1);
  call.pieces = divide_up(call.record_bytes, call.span_bytes);
}

void plan_record_spans(ExpertCall& call, const Planner& planner) {
  constexpr std::size_t longest_span = 4096;  // A warp has all of its loads in flight at once.
  call.plan = planner.in_two_shots(call.bytes, Slicer::among(1));
  static_assert(largest_unit_bytes >= 2 * cut_bytes * max_grid);
  const std::size_t room = std::max(call.plan.round_bytes, 2 * cut_bytes);
  const auto spans =
      divide_up<std::size_t>(call.record_bytes, std::min(longest_span, room - cut_bytes));
  call.span_bytes = static_cast<std::uint32_t>(round_up(
      divide_up<std::size_t>(call.record_bytes, spans), spans == 1 ? sizeof(Vector) : cut_bytes));
  call.pieces = divide_up(call.record_bytes, call.span_bytes);
  call.plan.block_bytes = room;
  call.plan.round_bytes = room / (call.span_bytes + sizeof(std::uint32_t));
}

/// The tiles follow only from what all ranks share.
void plan_tiles(ExpertCall& call) {
  const std::uint32_t room = call.fifos.least_chunk_bytes;
  const std::uint32_t fitting = room / round_up<std::uint32_t>(call.record_bytes, sizeof(Vector));
  const auto share = divide_up<std::uint32_t>(call.capacity, call.plan.grid);
  call.tile_tokens = std::clamp<std::uint32_t>(std::min(fitting, share), 1, 8 * sizeof(Word));
  call.pieces = divide_up(call.record_bytes, room);
}

Support judge_layout(const ExpertLayout& layout) {
  if (layout.capacity < 1 || layout.capacity > max_tokens)
    return refuse("a capacity of {} tokens is not from 1 to {}", layout.capacity, max_tokens);
  if (layout.experts < 1 || layout.experts > max_experts)
    return refuse("the number of experts, {}, is not from 1 to {}", layout.experts, max_experts);
  if (layout.top_k < 1 || layout.top_k > max_top_k)
    return refuse("a top_k of {} is not from 1 to {}", layout.top_k, max_top_k);
  return {};
}

std::string ExpertErrors::explain(const Signature& signature,
                                  std::span<const Word, field::signature> details) {
  if (details[0] != static_cast<Word>(ExpertFault::unknown_expert)) {
    return "its routing does not come from a dispatch of this rank and communicator, with this "
           "layout and number of tokens, and since any recovery";
  }
  return fmt::format("its token {} has the expert id {}, which is not from -1 to {}", details[1],
                     static_cast<std::int64_t>(details[2]), member_of_layout(signature, 1) - 1);
}

namespace collective {

Support Dispatch::check(const Arguments& arguments, int /*ranks*/) {
  if (arguments.id_type != DataType::i32 && arguments.id_type != DataType::i64)
    return refuse("expert ids are i32 or i64, not {}", name_of(arguments.id_type));
  for (const Payload& payload : arguments.payloads) {
    if (payload.row_bytes > largest_row_bytes)
      return refuse("a payload's rows of {} bytes exceed the limit of 2^24", payload.row_bytes);
  }
  return judge_tokens(arguments.layout, arguments.tokens, arguments.options);
}

Partition Dispatch::set_sizes(DispatchCall& call, const Arguments& arguments, int /*rank*/,
                              int ranks) {
  for (int i = 0; i < DispatchCall::max_columns; ++i) {
    call.columns[i].start = call.record_bytes;
    call.columns[i].bytes = static_cast<std::uint32_t>(column_of(arguments, i).row_bytes);
    call.record_bytes += round_up<std::uint32_t>(call.columns[i].bytes, sizeof(Vector));
  }
  call.experts = arguments.layout.experts;
  call.top_k = arguments.layout.top_k;
  call.has_wide_ids = arguments.id_type == DataType::i64;
  call.owners = Shards::among(ranks, arguments.layout.experts);
  return set_tokens(call, arguments.layout, arguments.tokens);
}

Signature Dispatch::bind(CallBuilder& builder, DispatchCall& call, const Arguments& arguments) {
  constexpr int columns = DispatchCall::max_columns;
  constexpr std::array<std::string_view, columns> input_names{
      "the expert ids", "payload 0's input", "payload 1's input", "payload 2's input",
      "payload 3's input"};
  constexpr std::array<std::string_view, columns> output_names{
      "the received ids", "payload 0's output", "payload 1's output", "payload 2's output",
      "payload 3's output"};
  const ExpertLayout& layout = arguments.layout;
  const int ranks = builder.nodes().world_size();

  std::array<Buffer, 2 * columns + 1> buffers;
  const auto outputs = std::span(buffers).first<columns>();
  const auto inputs = std::span(buffers).last<columns>();
  std::array<std::size_t, columns> row_bytes{};
  for (int i = 0; i < columns; ++i) {
    const Payload payload = column_of(arguments, i);
    row_bytes[i] = payload.row_bytes;
    inputs[i] = {input_names[i], payload.input, arguments.tokens * row_bytes[i]};
    outputs[i] = {output_names[i], payload.output, layout.capacity * ranks * row_bytes[i]};
  }
  const Buffer& routing = buffers[columns] = routing_buffer(arguments.routing, layout, ranks);
  check_buffers(buffers, columns + 1);
  check_alignment(inputs[0], size_in_bytes(arguments.id_type));
  check_alignment(outputs[0], size_in_bytes(arguments.id_type));

  Word payload_bytes = 0;
  for (int i = 0; i < columns; ++i) {
    call.columns[i].input = builder.attach_own(inputs[i]);
    call.columns[i].output = builder.attach_own(outputs[i]);
    payload_bytes += i == 0 ? 0 : row_bytes[i];
  }
  bind_routing(builder, call, layout, routing);
  return {.type = arguments.id_type,
          .count = word_of(layout),
          .options = arguments.options,
          .extra = payload_bytes | stable_hash(std::as_bytes(std::span(row_bytes))) << 32};
}

Signature::Fields Dispatch::fields_of(const Signature& signature) {
  Signature::Fields fields = layout_fields(signature);
  fields.emplace_back("bytes of a token's payloads", std::to_string(signature.extra & 0xffffffff));
  fields.emplace_back("sizes of the payloads",
                      fmt::format("the digest {:08x}", signature.extra >> 32));
  return fields;
}

Support Combine::check(const Arguments& arguments, int /*ranks*/) {
  if (std::ranges::count(float_types, arguments.type) == 0)
    return refuse("the type {} cannot be combined; f32, f16 and bf16 can", name_of(arguments.type));
  const std::size_t widest = largest_row_bytes / size_in_bytes(arguments.type);
  if (arguments.hidden < 1 || arguments.hidden > widest)
    return refuse("a hidden size of {} is not from 1 to {}", arguments.hidden, widest);
  return judge_tokens(arguments.layout, arguments.tokens, arguments.options);
}

Partition Combine::set_sizes(ExpertCall& call, const Arguments& arguments, int /*rank*/,
                             int /*ranks*/) {
  call.record_bytes = static_cast<std::uint32_t>(size_in_bytes(arguments.type, arguments.hidden));
  return set_tokens(call, arguments.layout, arguments.tokens);
}

Signature Combine::bind(CallBuilder& builder, ExpertCall& call, const Arguments& arguments) {
  const ExpertLayout& layout = arguments.layout;
  const Nodes& nodes = builder.nodes();
  const Buffer output{"the output", arguments.output, arguments.tokens * call.record_bytes};
  const Buffer input{"the input", arguments.input, call.bytes * nodes.world_size()};
  const Buffer routing = routing_buffer(arguments.routing, layout, nodes.world_size());
  check_buffers(std::array{output, input, routing}, 1);
  builder.attach(slot::input, input, nodes.are_several() ? Reach::own : Reach::peers);
  builder.attach(slot::output, output, Reach::own);
  bind_routing(builder, call, layout, routing);
  return {.type = arguments.type,
          .count = word_of(layout),
          .options = arguments.options,
          .extra = arguments.hidden};
}

Signature::Fields Combine::fields_of(const Signature& signature) {
  Signature::Fields fields = layout_fields(signature);
  fields.emplace_back("hidden size", std::to_string(signature.extra & 0xffffffff));
  fields.emplace_back("dispatch whose routing they combine",
                      fmt::format("call {}", signature.extra >> dispatch_shift));
  return fields;
}

}  // namespace collective
}  // namespace ub::detail
