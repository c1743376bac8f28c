#include "adapters/nccl/call.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "adapters/nccl/nccl.hpp"
#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "base/limits.hpp"

namespace ub::detail::stand_in {
namespace {

/// By NCCL's numbers.
constexpr std::array types{DataType::i8,  DataType::u8,   DataType::i32,     DataType::u32,
                           DataType::i64, DataType::u64,  DataType::f16,     DataType::f32,
                           DataType::f64, DataType::bf16, DataType::f8_e4m3, DataType::f8_e5m2};
constexpr std::array ops{ReduceOp::sum, ReduceOp::prod, ReduceOp::max, ReduceOp::min,
                         ReduceOp::avg};

std::size_t bytes_of(const Call& call) { return size_in_bytes(types[call.type], call.count); }

/// The bytes of a call's buffers on one rank.
struct Extents {
  std::size_t input;
  std::size_t output;
  /// How far the output starts after the input, where the call works in place.
  std::optional<std::ptrdiff_t> in_place;
};

Extents extents_of(const Call& call, int rank, int size) {
  const std::size_t part = bytes_of(call);
  const std::size_t whole = part * size;
  const auto own = static_cast<std::ptrdiff_t>(part * rank);
  const auto at_root = [&](std::size_t bytes) { return rank == call.root ? bytes : 0; };
  switch (call.kind) {
    case Kind::reduce_scatter:
      return {whole, part, own};
    case Kind::reduce:
      return {part, at_root(part), 0};
    case Kind::all_gather:
      return {part, whole, -own};
    case Kind::all_to_all:
      return {whole, whole, std::nullopt};
    case Kind::broadcast:
      return {at_root(part), part, 0};
    case Kind::gather:
      return {part, at_root(whole), -own};
    case Kind::scatter:
      return {at_root(whole), part, own};
    case Kind::send:
      return {part, 0, std::nullopt};
    case Kind::recv:
      return {0, part, std::nullopt};
    default:
      return {part, part, 0};
  }
}

Extents extents_of(const Call& call, const Carrier& carrier) {
  return extents_of(call, carrier.communicator.rank(), carrier.communicator.world_size());
}

std::ptrdiff_t distance(const void* from, const void* to) {
  return reinterpret_cast<std::intptr_t>(to) - reinterpret_cast<std::intptr_t>(from);
}

bool overlap(const void* one, std::size_t one_bytes, const void* other, std::size_t other_bytes) {
  return one_bytes != 0 && other_bytes != 0 && std::cmp_less(distance(one, other), one_bytes) &&
         std::cmp_less(distance(other, one), other_bytes);
}

/// A message to oneself is a copy in the order of the communicator's calls, on either backend.
void copy(Carrier& carrier, void* to, const void* from, std::size_t bytes, Stream stream) {
  const int self = carrier.communicator.rank();
  const Send send{from, bytes, DataType::u8, self};
  const Recv recv{to, bytes, DataType::u8, self};
  carrier.communicator.send_recv({&send, 1}, {&recv, 1}, stream);
}

/// Gives each batch the next messages of every peer and direction, so that no peer is left out.
void send_and_receive(Carrier& carrier, const std::vector<Send>& sends,
                      const std::vector<Recv>& recvs, Stream stream) {
  if (sends.size() + recvs.size() <= max_open_transfers)
    return carrier.communicator.send_recv(sends, recvs, stream);
  const std::size_t each = max_open_transfers / 2 / carrier.communicator.world_size();
  const auto batch_of = [&]<class Message>(const std::vector<Message>& all, std::size_t number) {
    std::array<std::size_t, max_node_ranks> earlier{};
    std::vector<Message> batch;
    for (const Message& message : all) {
      if (earlier[message.peer]++ / each == number) batch.push_back(message);
    }
    return batch;
  };
  for (std::size_t number = 0; number * each < std::max(sends.size(), recvs.size()); ++number)
    carrier.communicator.send_recv(batch_of(sends, number), batch_of(recvs, number), stream);
}

}  // namespace

Verdict judge(const Call& call, const Entry& entry, const Carrier& carrier) {
  const int size = carrier.communicator.world_size();
  const auto is_below = [](int value, std::size_t limit) {
    return value >= 0 && std::cmp_less(value, limit);
  };
  const bool is_plain_op = is_below(call.op, ops.size());
  const bool has_good_config = call.config == nullptr || (call.config->magic == config_magic &&
                                                          call.config->size >= sizeof(CallConfig));
  if (!is_below(call.type, types.size()) || !is_below(call.root, size) || call.count > max_bytes ||
      !has_good_config || (!is_plain_op && !entry.find_op(call.op))) {
    return Verdict::unknown_argument;
  }
  if (call.config != nullptr) return Verdict::has_config;
  if (!is_plain_op) return Verdict::own_op;  // Its scalar may differ by rank, and ours may not.
  // The library divides the true sum, and NCCL what is left of it in 8 bits.
  if (ops[call.op] == ReduceOp::avg &&
      (types[call.type] == DataType::i8 || types[call.type] == DataType::u8)) {
    return Verdict::wrapping_average;
  }
  // Whatever their sizes, the messages of a group must all advance together.
  if (call.is_message()) return Verdict::carried;
  const Extents at_root = extents_of(call, call.root, size);
  return std::max(at_root.input, at_root.output) > carrier.max_size ? Verdict::too_large
                                                                    : Verdict::carried;
}

void check_buffers(const Call& call, const Carrier& carrier) {
  const Extents extents = extents_of(call, carrier);
  if (call.input == nullptr && extents.input != 0)
    fail(ErrorCode::invalid_argument, "{} was given a null sendbuff", name_of(call.kind));
  if (call.output == nullptr && extents.output != 0)
    fail(ErrorCode::invalid_argument, "{} was given a null recvbuff", name_of(call.kind));
}

void carry(const Call& call, Carrier& carrier) {
  const auto [kind, given_input, output, count, type_number, op, root, comm, stream, config] = call;
  const void* input = given_input;
  // NCCL accepts buffers that overlap in any way, and nccl-tests passes such. The library does not,
  // and one rank cannot decide to forward.
  if (const Extents extents = extents_of(call, carrier);
      overlap(input, extents.input, output, extents.output) &&
      distance(input, output) != extents.in_place) {
    std::byte* spare = carrier.spare_memory(extents.input, stream);
    copy(carrier, spare, input, extents.input, stream);
    input = spare;
  }
  Communicator& ours = carrier.communicator;
  const DataType type = types[type_number];
  const CallOptions options{.op = ops[op]};
  // Where nothing is reduced, NCCL asks only that the ranks agree on the bytes.
  const std::size_t bytes = bytes_of(call);
  switch (kind) {
    case Kind::all_reduce:
      return ours.all_reduce(input, output, count, type, stream, options);
    case Kind::reduce_scatter:
      return ours.reduce_scatter(input, output, count, type, stream, options);
    case Kind::reduce:
      return ours.reduce(input, output, count, type, root, stream, options);
    case Kind::all_gather:
      return ours.all_gather(input, output, bytes, DataType::u8, stream);
    case Kind::all_to_all:
      return ours.all_to_all(input, output, bytes, DataType::u8, stream);
    case Kind::broadcast:
      return ours.broadcast(input, output, bytes, DataType::u8, root, stream);
    case Kind::gather:
      return ours.gather(input, output, bytes, DataType::u8, root, stream);
    case Kind::scatter:
      return ours.scatter(input, output, bytes, DataType::u8, root, stream);
    default:
      fail(ErrorCode::invalid_argument, "{} is no collective", name_of(kind));
  }
}

void carry_messages(std::span<const Call> calls, Carrier& carrier) {
  const Stream stream = calls.front().stream;
  std::vector<Send> sends;
  for (const Call& call : calls) {
    if (call.kind == Kind::send)
      sends.push_back({call.input, bytes_of(call), DataType::u8, call.root});
  }
  // A receive whose buffer overlaps another's lands elsewhere first. So does every later one that
  // overlaps it, which keeps the order of their writes.
  std::vector<Recv> recvs;
  struct Detour {
    std::size_t recv;
    void* output;
    std::size_t offset;  ///< In the spare memory.
  };
  std::vector<Detour> detours;
  std::size_t spare_bytes = 0;
  for (const Call& call : calls) {
    if (call.kind != Kind::recv) continue;
    const Recv& recv =
        recvs.emplace_back(Recv{call.output, bytes_of(call), DataType::u8, call.root});
    if (std::ranges::none_of(calls, [&](const Call& other) {
          const bool is_sent = other.kind == Kind::send;
          return (is_sent || &other < &call) &&
                 overlap(recv.data, recv.count, is_sent ? other.input : other.output,
                         bytes_of(other));
        })) {
      continue;
    }
    detours.push_back({recvs.size() - 1, call.output, spare_bytes});
    spare_bytes += round_up(recv.count, std::size_t{256});
  }
  std::byte* spare = detours.empty() ? nullptr : carrier.spare_memory(spare_bytes, stream);
  for (const Detour& detour : detours) recvs[detour.recv].data = spare + detour.offset;
  send_and_receive(carrier, sends, recvs, stream);
  for (const auto& [recv, output, offset] : detours)
    copy(carrier, output, spare + offset, recvs[recv].count, stream);
}

void announce(const Call& call, Carrier& carrier) {
  // A mismatch shows both tags. The kind and the root go into the digest.
  const auto digest = static_cast<std::uint32_t>(call.root << 8 | static_cast<int>(call.kind));
  carrier.communicator.barrier(call.stream, {.tag = bytes_of(call), .shape_digest = digest});
}

Result forward(const Call& call) {
  const auto& [kind, input, output, count, type, op, root, comm, stream, config] = call;
  const auto either = [&](auto plain, auto configured, auto... own) {
    return call.config == nullptr ? plain(call.input, call.output, call.count, call.type, own...,
                                          call.comm, call.stream)
                                  : configured(call.input, call.output, call.count, call.type,
                                               own..., call.comm, call.stream, call.config);
  };
  const Nccl& real = nccl();
  switch (kind) {
    case Kind::all_reduce:
      return either(real.AllReduce, real.AllReduceConfig, op);
    case Kind::reduce_scatter:
      return either(real.ReduceScatter, real.ReduceScatterConfig, op);
    case Kind::reduce:
      return either(real.Reduce, real.ReduceConfig, op, root);
    case Kind::all_gather:
      return either(real.AllGather, real.AllGatherConfig);
    case Kind::all_to_all:
      return either(real.AlltoAll, real.AlltoAllConfig);
    case Kind::broadcast:
      return either(real.Broadcast, real.BroadcastConfig, root);
    case Kind::gather:
      return either(real.Gather, real.GatherConfig, root);
    case Kind::scatter:
      return either(real.Scatter, real.ScatterConfig, root);
    case Kind::send:
      return real.Send(input, count, type, root, comm, stream);
    default:
      return real.Recv(output, count, type, root, comm, stream);
  }
}

std::shared_ptr<void> keep_config(Call& call) {
  if (call.config == nullptr) return nullptr;
  struct Copy {
    std::vector<CallConfig> storage;
    std::string algorithms;
  };
  const auto copy = std::make_shared<Copy>();
  copy->storage.resize(call.config->size / sizeof(CallConfig) + 1);
  std::memcpy(copy->storage.data(), call.config, call.config->size);
  CallConfig& config = copy->storage.front();
  config.vendor_options = nullptr;  // NVIDIA's NCCL ignores them.
  if (config.algorithms != nullptr)
    config.algorithms = (copy->algorithms = config.algorithms).c_str();
  call.config = &config;
  return copy;
}

}  // namespace ub::detail::stand_in
