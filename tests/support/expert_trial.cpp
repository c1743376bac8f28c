#include "support/expert_trial.hpp"

#include <algorithm>
#include <cstring>
#include <random>

namespace ub::test {

ExpertStep::Router ExpertStep::random_router(std::uint64_t routing_seed,
                                             const std::function<std::size_t(int)>& tokens) const {
  return [shape = layout, routing_seed, tokens](int rank) {
    std::mt19937_64 random(routing_seed * 16 + rank);
    std::vector<std::int64_t> ids(tokens(rank) * shape.top_k);
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % (shape.experts + 1)) - 1;
    return ids;
  };
}

ExpertTrial::ExpertTrial(const Rank& rank, UserBuffersManager& manager, const Communicator& comm,
                         const ExpertStep& step, bool outside, std::size_t shift)
    : rank_(&rank),
      step_(step),
      routing_(rank, manager, comm.routing_bytes(step.layout), outside),
      computed_(rank, manager, step.layout.capacity * rank.size() * row_bytes(1), !outside, shift),
      output_(rank, manager, step.layout.capacity * row_bytes(1), outside, shift) {
  for (std::size_t column = 0; column < columns; ++column) {
    const std::size_t bytes = step.layout.capacity * row_bytes(column);
    inputs_.emplace_back(rank, manager, bytes, outside, column == 0 ? 0 : shift);
    received_.emplace_back(rank, manager, bytes * rank.size(), outside, column == 0 ? 0 : shift);
  }
  routing_.clear();
  received_[0].clear();
  load(step.ids_of, step.seed);
}

std::size_t ExpertTrial::row_bytes(std::size_t column) const {
  if (column == 0) return step_.layout.top_k * width_of(step_.id_type);
  return column == 1 ? step_.hidden * width_of(step_.type) : step_.further_bytes[column - 2];
}

bool ExpertTrial::goes(int from, std::size_t token, int to) const {
  // Dealing the experts out one at a time gives each rank's number of them.
  const auto experts_of = [&](int rank) {
    return (step_.layout.experts + rank_->size() - 1 - rank) / rank_->size();
  };
  int first = 0;
  for (int rank = 0; rank < to; ++rank) first += experts_of(rank);
  return std::ranges::any_of(
      std::span(ids_[from]).subspan(token * step_.layout.top_k, step_.layout.top_k),
      [&](std::int64_t id) { return id >= first && id < first + experts_of(to); });
}

Bytes ExpertTrial::sent(std::size_t column, int from, std::size_t token) const {
  const std::uint64_t seed = (step_.seed << 24) + (first_token_ + token) * 32 + column;
  if (column != 0) return Message{row_bytes(column), DataType::u8, ReduceOp::sum, seed}.input(from);
  Bytes ids(row_bytes(0));
  const std::size_t width = width_of(step_.id_type);
  for (int k = 0; k < step_.layout.top_k; ++k)
    std::memcpy(&ids[k * width], &ids_[from][token * step_.layout.top_k + k], width);
  return ids;
}

Bytes ExpertTrial::computed(int from, std::size_t token, int by) const {
  const std::uint64_t seed = (step_.seed << 24) + (first_token_ + token) * 32 + 16 + by;
  return Message{step_.hidden, step_.type, ReduceOp::sum, seed}.input(from);
}

Bytes ExpertTrial::landed(Bytes unused,
                          const std::function<Bytes(int, std::size_t)>& row_of) const {
  for (int from = 0; from < rank_->size(); ++from) {
    for (std::size_t token = 0; token < tokens_of(from); ++token) {
      if (!goes(from, token, rank_->index())) continue;
      const Bytes row = row_of(from, token);
      std::ranges::copy(row, unused.data() + (from * step_.layout.capacity + token) * row.size());
    }
  }
  return unused;
}

// The received ids and the routing keep what the last dispatch left there.
void ExpertTrial::load(const ExpertStep::Router& ids_of, std::uint64_t seed,
                       std::size_t first_token) {
  step_.seed = seed;
  first_token_ = first_token;
  ids_.clear();
  for (int rank = 0; rank < rank_->size(); ++rank) ids_.push_back(ids_of(rank));
  for (std::size_t column = 0; column < columns; ++column) {
    Bytes rows;
    for (std::size_t token = 0; token < tokens_of(rank_->index()); ++token) {
      const Bytes row = sent(column, rank_->index(), token);
      rows.insert(rows.end(), row.begin(), row.end());
    }
    rows.resize(inputs_[column].size());
    inputs_[column].load(rows);
    if (column != 0) received_[column].clear();
  }
  computed_.load(landed(nans(step_.type, computed_.size()), [&](int from, std::size_t token) {
    return computed(from, token, rank_->index());
  }));
  output_.clear();
}

DispatchArguments ExpertTrial::dispatch_arguments() const {
  DispatchArguments arguments{.layout = step_.layout,
                              .tokens = tokens_of(rank_->index()),
                              .expert_ids = inputs_[0].data(),
                              .received_ids = received_[0].data(),
                              .id_type = step_.id_type,
                              .routing = routing_.data()};
  for (std::size_t column = 1; column < columns; ++column)
    arguments.payloads[column - 1] = {inputs_[column].data(), received_[column].data(),
                                      row_bytes(column)};
  return arguments;
}

CombineArguments ExpertTrial::combine_arguments() const {
  return {step_.layout,    tokens_of(rank_->index()),
          routing_.data(), computed_.data(),
          output_.data(),  step_.hidden,
          step_.type};
}

testing::AssertionResult ExpertTrial::verify_dispatch() const {
  for (std::size_t column = 0; column < columns; ++column) {
    const Bytes unused(received_[column].size(), column == 0 ? std::byte{0xff} : Guarded::filler);
    testing::AssertionResult result = received_[column].holds(
        landed(unused, [&](int from, std::size_t token) { return sent(column, from, token); }));
    if (!result) return result << " in column " << column << ", seed " << step_.seed;
  }
  return routing_.holds(routing_.contents()) << " around the routing";
}

Bytes ExpertTrial::padded_output(Bytes rows) const {
  rows.resize(output_.size(), Guarded::filler);
  return rows;
}

testing::AssertionResult ExpertTrial::verify_combine() const {
  Bytes expected;
  for (std::size_t token = 0; token < tokens_of(rank_->index()); ++token) {
    std::vector<Bytes> rows;
    for (int by = 0; by < rank_->size(); ++by) {
      if (goes(rank_->index(), token, by)) rows.push_back(computed(rank_->index(), token, by));
    }
    const Bytes sum = rows.empty() ? Bytes(row_bytes(1))
                                   : reduce(step_.type, ReduceOp::sum, rows,
                                            one_node(static_cast<int>(rows.size())));
    expected.insert(expected.end(), sum.begin(), sum.end());
  }
  return output_.holds(padded_output(expected)) << " in the combined rows, seed " << step_.seed;
}

testing::AssertionResult ExpertTrial::run(Communicator& comm) const {
  dispatch(comm);
  combine(comm);
  comm.synchronize(rank_->stream());
  const testing::AssertionResult dispatched = verify_dispatch();
  return dispatched ? verify_combine() : dispatched;
}

testing::AssertionResult ExpertTrial::output_is_nan() const {
  return output_.holds(padded_output(nans(step_.type, tokens_of(rank_->index()) * row_bytes(1))));
}

testing::AssertionResult ExpertTrial::no_row_is_used() const {
  return received_[0].holds(Bytes(received_[0].size(), std::byte{0xff}));
}

}  // namespace ub::test
