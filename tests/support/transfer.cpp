#include "support/transfer.hpp"

#include <algorithm>

#include "base/names.hpp"

namespace ub::test {
namespace {

Bytes patched(Bytes whole, std::size_t at, const Bytes& part) {
  std::ranges::copy(part, whole.data() + at);
  return whole;
}

}  // namespace

Transfer::Transfer(const Rank& rank, UserBuffersManager& manager, Operation operation,
                   const Message& message, const Placing& placing)
    : rank_(&rank),
      operation_(operation),
      message_(message),
      root_(static_cast<int>(message.seed % rank.size())),
      rows_(operation == Operation::all_gather_rows ? 1 + message.seed % (2 * rank.size() + 1)
                                                    : rank.size()),
      unevenness_(message.seed),
      in_place_(placing.in_place && has_output()),
      input_(rank, manager, scatters() ? bytes_before(rank.size()) : part_bytes(rank.index()),
             placing.input_outside, placing.input_shift),
      output_(rank, manager,
              scatters() || is(Operation::reduce) ? part_bytes(rank.index())
                                                  : bytes_before(rank.size()),
              placing.output_outside, placing.output_shift) {
  load(message.seed);
}

std::size_t Transfer::part_bytes(int rank) const {
  if (operation_ == Operation::broadcast) return rank == root_ ? message_.bytes() : 0;
  if (is(Operation::all_gather_v) || is(Operation::reduce_scatter_v)) {
    const std::size_t count = message_.count;
    return std::array<std::size_t, 4>{count, 0, count / 3, count + 1}[(unevenness_ + rank) % 4] *
           width_of(message_.type);
  }
  std::size_t rows = 0;
  for (std::size_t row = rank; row < rows_; row += rank_->size()) ++rows;
  return rows * message_.bytes();
}

std::size_t Transfer::bytes_before(int rank) const {
  if (is(Operation::reduce)) return 0;  // Every input lies over the whole message.
  std::size_t bytes = 0;
  for (int other = 0; other < rank; ++other) bytes += part_bytes(other);
  return bytes;
}

Bytes Transfer::input_of(int rank) const {
  Message whole = message_;
  whole.count = (scatters() ? input_.size() : part_bytes(rank)) / width_of(whole.type);
  return whole.input(rank);
}

Bytes Transfer::expected() const {
  if (is(Operation::reduce)) return message_.expected(rank_->layout());
  if (is(Operation::scatter))
    return slice(input_of(root_), bytes_before(rank_->index()), message_.bytes());
  if (scatters()) {
    Message whole = message_;
    whole.count = input_.size() / width_of(whole.type);
    return slice(whole.expected(rank_->layout()), bytes_before(rank_->index()), output_.size());
  }
  Bytes all(output_.size());
  for (int rank = 0; rank < rank_->size(); ++rank) {
    all = patched(std::move(all), bytes_before(rank), input_of(rank));
  }
  return all;
}

void Transfer::load(std::uint64_t data_seed) {
  message_.seed = data_seed;
  const Bytes input = input_of(rank_->index());
  input_.load(input);
  output_.clear();
  if (!has_output()) output_.load(untouched_ = Bytes(output_.size(), std::byte{0x5a}));
  if (in_place_ && !scatters()) rank_->upload(output_.data() + bytes_before(rank_->index()), input);
}

void Transfer::enqueue(Communicator& comm, int stream_number) const {
  const std::size_t own = bytes_before(rank_->index());
  const void* input = in_place_ && !scatters() ? output_.data() + own : input_.data();
  void* output = in_place_ && scatters() ? input_.data() + own : output_.data();
  const Stream stream = rank_->stream(stream_number);
  const auto [count, type, op, seed] = message_;
  // What a rank does not use is null in some calls, and in others a buffer that must stay as it is.
  const bool passes_null = seed % 3 != 0 && rank_->index() != root_;
  std::vector<std::size_t> counts(rank_->size());
  for (int rank = 0; rank < rank_->size(); ++rank) counts[rank] = part_bytes(rank) / width_of(type);
  if (is(Operation::all_gather_v)) {
    comm.all_gather_v(input, output, counts, type, stream);
  } else if (is(Operation::reduce_scatter_v)) {
    comm.reduce_scatter_v(input, output, counts, type, stream, options_of(op));
  } else if (is(Operation::reduce)) {
    comm.reduce(input, passes_null ? nullptr : output, count, type, root_, stream, options_of(op));
  } else if (is(Operation::gather)) {
    comm.gather(input, passes_null ? nullptr : output, count, type, root_, stream);
  } else if (is(Operation::scatter)) {
    comm.scatter(passes_null ? nullptr : input, output, count, type, root_, stream);
  } else if (scatters()) {
    comm.reduce_scatter(input, output, count, type, stream, options_of(op));
  } else if (operation_ == Operation::broadcast) {
    comm.broadcast(rank_->index() == root_ ? input : nullptr, output, count, type, root_, stream);
  } else if (operation_ == Operation::all_gather) {
    comm.all_gather(input, output, count, type, stream);
  } else {
    comm.all_gather_rows(input, output, rows_, count, type, stream);
  }
}

testing::AssertionResult Transfer::verify() const {
  const Bytes input = input_of(rank_->index());
  testing::AssertionResult result =
      in_place_ && scatters()
          ? input_.holds(patched(input, bytes_before(rank_->index()), expected()))
          : output_.holds(has_output() ? expected() : untouched_);
  if (result && !in_place_) result = input_.holds(input) << " in the input";
  return result << "; operation " << static_cast<int>(operation_) << ", " << message_.count << ' '
                << detail::name_of(message_.type) << ", seed " << message_.seed;
}

testing::AssertionResult Transfer::run(Communicator& comm) const {
  enqueue(comm);
  comm.synchronize(rank_->stream());
  return verify();
}

testing::AssertionResult Transfer::output_is_nan() const {
  return output_.holds(has_output() ? nans(message_.type, output_.size()) : untouched_);
}

}  // namespace ub::test
