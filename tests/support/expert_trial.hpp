#pragma once

#include <functional>

#include "support/trial.hpp"

namespace ub::test {

/// A step of a mixture of experts, which every rank can work out whole.
struct ExpertStep {
  /// A rank's expert ids, `top_k` for each of its tokens.
  using Router = std::function<std::vector<std::int64_t>(int rank)>;

  ExpertLayout layout{};
  std::size_t hidden = 0;
  DataType type = DataType::bf16;
  DataType id_type = DataType::i32;
  /// Of the payloads after the first, which is the hidden state.
  std::array<std::size_t, 3> further_bytes{};
  Router ids_of{};
  std::uint64_t seed = 0;  ///< Of the values.

  /// Five tokens for each rank, for a test that is about something else.
  [[nodiscard]] static ExpertStep small() {
    ExpertStep step{{8, 16, 2}, 64};
    step.ids_of = step.random_router(1, [](int /*rank*/) { return 5; });
    return step;
  }

  /// Ids from -1 on, with repeats, for `tokens(rank)` tokens.
  [[nodiscard]] Router random_router(std::uint64_t routing_seed,
                                     const std::function<std::size_t(int)>& tokens) const;
};

/// One rank's side of a dispatch and its combine.
///
/// The experts' row for a token depends on its rank, the experts' rank, and its place in the batch
/// plus `first_token`. Every unused row holds NaN.
class ExpertTrial {
 public:
  ExpertTrial(const Rank& rank, UserBuffersManager& manager, const Communicator& comm,
              const ExpertStep& step, bool outside = false, std::size_t shift = 0);

  /// Other ids, for as many tokens or fewer. A captured call needs as many.
  void load(const ExpertStep::Router& ids_of, std::uint64_t seed, std::size_t first_token = 0);

  [[nodiscard]] DispatchArguments dispatch_arguments() const;
  [[nodiscard]] CombineArguments combine_arguments() const;
  void dispatch(Communicator& comm) const { comm.dispatch(dispatch_arguments(), rank_->stream()); }
  void combine(Communicator& comm) const { comm.combine(combine_arguments(), rank_->stream()); }

  [[nodiscard]] testing::AssertionResult verify_dispatch() const;
  [[nodiscard]] testing::AssertionResult verify_combine() const;
  /// Both calls, and both checks.
  [[nodiscard]] testing::AssertionResult run(Communicator& comm) const;

  [[nodiscard]] Bytes output() const { return output_.contents(); }
  [[nodiscard]] testing::AssertionResult output_is_nan() const;
  [[nodiscard]] testing::AssertionResult no_row_is_used() const;

 private:
  static constexpr std::size_t columns = 5;  ///< The ids, and the payloads.

  [[nodiscard]] std::size_t row_bytes(std::size_t column) const;
  [[nodiscard]] std::size_t tokens_of(int rank) const {
    return ids_[rank].size() / step_.layout.top_k;
  }
  [[nodiscard]] bool goes(int from, std::size_t token, int to) const;
  [[nodiscard]] Bytes sent(std::size_t column, int from, std::size_t token) const;
  [[nodiscard]] Bytes computed(int from, std::size_t token, int by) const;
  /// The rows of all ranks as this one should have them, over a background of `unused`.
  [[nodiscard]] Bytes landed(Bytes unused,
                             const std::function<Bytes(int, std::size_t)>& row_of) const;
  [[nodiscard]] Bytes padded_output(Bytes rows) const;

  const Rank* rank_;
  ExpertStep step_;
  std::size_t first_token_ = 0;
  std::vector<std::vector<std::int64_t>> ids_;
  std::vector<Guarded> inputs_;
  std::vector<Guarded> received_;
  Guarded routing_;
  Guarded computed_;
  Guarded output_;
};

}  // namespace ub::test
