// The fused call with a first norm, and with the finalize of experts.

#include <random>

#include "support/norm_trial.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

constexpr std::size_t distinct_rows = 7;  // As NormCase::data has.

/// What a plain fused call makes of `sum`, as the only rank's input. NormTrial holds that to fp64.
Bytes normed(const Rank& rank, UserBuffersManager& manager, RmsNormArguments form, const Bytes& sum,
             const Bytes& weight) {
  Communicator alone = Communicator::of_ranks(manager, {rank.index()});
  const Guarded rows(rank, manager, sum.size());
  const Guarded weights(rank, manager, weight.size());
  rows.load(sum);
  weights.load(weight);
  alone.all_reduce_rms_norm({.rows = distinct_rows,
                             .hidden = form.hidden,
                             .type = form.type,
                             .input = rows.data(),
                             .weight = weights.data(),
                             .one_plus_weight = form.one_plus_weight,
                             .epsilon = form.epsilon,
                             .output = rows.data()},
                            rank.stream());
  Bytes result = rows.contents();
  EXPECT_TRUE(is_norm_of(
      form, {.input = {}, .sum = sum, .bias = {}, .residual = {}, .weight = weight}, result));
  return result;
}

/// One rank's operands of a finalize, which every rank can work out.
struct Experts {
  static constexpr std::size_t row_count = 11;

  Experts(const RmsNormArguments& form, int rank, int top_k, bool has_weights)
      : rows(Message{row_count * form.hidden, form.type, ReduceOp::sum, 77}.input(rank)),
        indices(distinct_rows * top_k),
        weights(has_weights ? indices.size() : 0) {
    std::mt19937 random(rank);
    for (std::int32_t& index : indices)
      index = static_cast<std::int32_t>(random() % (row_count + 1)) - 1;
    for (std::size_t i = 0; i < weights.size(); ++i)
      weights[i] = indices[i] < 0 ? NAN : static_cast<float>(random() % 1000) / 997;
  }

  [[nodiscard]] Bytes partial_sums(const RmsNormArguments& form, const Bytes& shared) const {
    const std::size_t width = width_of(form.type);
    const std::size_t top_k = indices.size() / distinct_rows;
    const auto value = [&](const Bytes& data, std::size_t index) {
      return static_cast<float>(decode(form.type, element(data, index, width)));
    };
    std::vector<double> sums(distinct_rows * form.hidden);
    for (std::size_t at = 0; at < sums.size(); ++at) {
      float total = 0;
      for (std::size_t k = at / form.hidden * top_k; k < (at / form.hidden + 1) * top_k; ++k) {
        if (indices[k] < 0) continue;
        total += (weights.empty() ? 1 : weights[k]) *
                 value(rows, indices[k] * form.hidden + at % form.hidden);
      }
      sums[at] = shared.empty() ? total : total + value(shared, at);
    }
    return encoded(form.type, sums);
  }

  Bytes rows;
  std::vector<std::int32_t> indices;
  std::vector<float> weights;
};

template <class T>
Guarded holding(const Rank& rank, UserBuffersManager& manager, const std::vector<T>& values,
                std::size_t repeats = 1, std::size_t shift = 0) {
  const auto bytes = std::as_bytes(std::span(values));
  Guarded buffer(rank, manager, bytes.size() * repeats, rank.is_last(), shift);
  buffer.load(repeat({bytes.begin(), bytes.end()}, buffer.size()));
  return buffer;
}

void call(const Rank& rank, Communicator& comm, const RmsNormArguments& arguments) {
  comm.all_reduce_rms_norm(arguments, rank.stream());
  comm.synchronize(rank.stream());
}

TEST_P(Peers, AFirstNormGivesTheBitsOfTwoSeparateNormsUnderEveryQuantization) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    std::uint64_t variety = 0;
    for (const auto& [hidden, type] :
         {std::pair{640, DataType::bf16}, {77, DataType::f16}, {128, DataType::f32}}) {
      const NormCase plain{{.hidden = static_cast<std::size_t>(hidden),
                            .type = type,
                            .one_plus_weight = hidden == 640,
                            .epsilon = 1e-6F}};
      NormData data = plain.data(rank);
      const Bytes own_input = data.input;
      const Bytes pre_weight = Message{plain.form.hidden, type, ReduceOp::sum, 5}.input(0);
      const Bytes bias = Message{plain.form.hidden, type, ReduceOp::sum, 6}.input(0);
      const Bytes biased = new_residual(
          plain.form, {.input = {}, .sum = data.sum, .bias = bias, .residual = {}, .weight = {}});
      // The results must be those of a plain call whose sum is the first norm's output.
      data.input = data.sum = normed(rank, manager, plain.form, biased, pre_weight);
      rank.barrier();  // No kernel waits for a rank that is still making its own group.
      if (rank.index() != 0) data.input = repeat(encoded(type, {-0.0}), data.sum.size());
      for (NormCase one : plain.in_every_quantization()) {
        const std::size_t repeats = ++variety % 2 == 0 ? 1 : 5;
        one.form.rows = distinct_rows * repeats;
        one.has_output = variety % 3 != 0 || one.form.quantization == Quantization::none;
        data.global_scale = one.data(rank).global_scale;
        NormPlacing placing = NormPlacing::mixed(rank, variety, width_of(type));
        placing.reuse = NormPlacing::Reuse::none;
        NormTrial trial(rank, manager, one, placing, data);
        EXPECT_TRUE(trial.learn(comm));
        const std::array operands{
            holding(rank, manager, own_input, repeats),
            holding(rank, manager, pre_weight, 1, variety % 2 * width_of(type)),
            holding(rank, manager, bias)};
        RmsNormArguments arguments = trial.arguments();
        arguments.input = operands[0].data();
        arguments.pre_weight = operands[1].data();
        arguments.bias = operands[2].data();
        call(rank, comm, arguments);
        EXPECT_TRUE(trial.verify());
      }
    }
  });
}

TEST_P(Peers, AFinalizeGivesTheBitsOfTheFusedCallOnItsPartialSums) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    auto comm = sized_communicator(manager, rank.cramped_sizing());
    for (std::uint64_t variety = 0; variety < 8; ++variety) {
      const std::size_t repeats = variety % 4 == 3 ? 6 : 1;
      const DataType type = std::array{DataType::bf16, DataType::f16, DataType::f32}[variety % 3];
      NormCase one =
          NormCase::mixed(distinct_rows * repeats, variety % 2 == 0 ? 384 : 301, type, variety);
      one.has_output = true;
      const int top_k = std::array{1, 3, 11}[variety % 3];
      const auto shared_of = [&](int peer) {
        return Message{variety % 4 < 2 ? distinct_rows * one.form.hidden : 0, type}.input(peer);
      };
      std::vector<Bytes> partial_sums(rank.size());
      for (int peer = 0; peer < rank.size(); ++peer)
        partial_sums[peer] =
            Experts(one.form, peer, top_k, variety != 1).partial_sums(one.form, shared_of(peer));
      NormData data = one.data(rank);
      data.input = partial_sums[rank.index()];
      data.sum = reduce(type, ReduceOp::sum, partial_sums, rank.layout());
      NormTrial trial(rank, manager, one, {}, data);
      EXPECT_TRUE(trial.learn(comm));

      const Experts own(one.form, rank.index(), top_k, variety != 1);
      const Guarded shared = holding(rank, manager, shared_of(rank.index()), repeats);
      const Guarded rows = holding(rank, manager, own.rows, 1, variety % 2 * width_of(type));
      const Guarded indices = holding(rank, manager, own.indices, repeats);
      const Guarded weights = holding(rank, manager, own.weights, repeats);
      RmsNormArguments arguments = trial.arguments();
      arguments.input = shared.size() == 0 ? nullptr : shared.data();
      arguments.finalize = {
          top_k, rows.data(), Experts::row_count,
          reinterpret_cast<const std::int32_t*>(indices.data()),
          weights.size() == 0 ? nullptr : reinterpret_cast<const float*>(weights.data())};
      call(rank, comm, arguments);
      EXPECT_TRUE(trial.verify());
    }
  });
}

TEST_P(Pair, AnIndexThatIsNoExpertRowsFailsEveryRankAndLeavesNoResult) {
  run([](const Rank& rank) {
    for (const bool has_first_norm : {false, true}) {
      auto manager = rank.manager();
      Communicator comm(manager);
      const NormTrial trial(rank, manager, {{.rows = distinct_rows, .hidden = 64, .epsilon = 1}});
      RmsNormArguments arguments = trial.arguments();
      Experts own(arguments, rank.index(), 2, false);
      if (rank.is_last()) own.indices[5] = Experts::row_count;
      const Guarded rows = holding(rank, manager, own.rows);
      const Guarded indices = holding(rank, manager, own.indices);
      arguments.finalize = {2, rows.data(), Experts::row_count,
                            reinterpret_cast<const std::int32_t*>(indices.data())};
      if (has_first_norm) arguments.pre_weight = arguments.weight;
      rank.barrier();
      if (rank.is_last()) rank.delay(50ms);  // Its peer's call has begun by then.
      EXPECT_TRUE(fails([&] { call(rank, comm, arguments); }, ErrorCode::invalid_argument,
                        {"rank 1", "row 2", "index 11", "11 expert rows"}));
      EXPECT_TRUE(trial.outputs_are_nan());
    }
  });
}

TEST_P(Pair, AFirstNormMustBeAgreedOnAndBadEpiloguesAreRefused) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const NormTrial trial(rank, manager,
                          {{.rows = 4, .hidden = 64, .type = DataType::f16, .epsilon = 1}});
    const auto refused = [&](const auto& change, std::initializer_list<std::string> words) {
      RmsNormArguments arguments = trial.arguments();
      arguments.pre_weight = arguments.weight;
      change(arguments);
      return fails([&] { call(rank, comm, arguments); }, ErrorCode::invalid_argument, words);
    };
    EXPECT_TRUE(refused([](auto& one) { one.sharded_residual = true; }, {"sharded_residual"}));
    EXPECT_TRUE(refused([](auto& one) { one.pre_weight = one.output; }, {"pre_weight", "overlap"}));
    EXPECT_TRUE(refused([](auto& one) { one.residual = one.output, one.residual_out = nullptr; },
                        {"not the residual"}));
    EXPECT_TRUE(refused([](auto& one) { one.finalize.top_k = 65; }, {"top_k of 65"}));
    EXPECT_TRUE(refused([](auto& one) { one.finalize.top_k = 2; }, {"row_indices is null"}));
    EXPECT_TRUE(refused([](auto& one) { one.finalize.expert_rows = one.input; }, {"top_k is 0"}));
    EXPECT_TRUE(
        refused([](auto& one) { one.finalize = {1, one.output, 2}; }, {"expert_rows", "overlap"}));

    RmsNormArguments arguments = trial.arguments();
    EXPECT_FALSE(comm.supports({.rows = 4,
                                .hidden = 64,
                                .sharded_residual = true,
                                .epsilon = 1,
                                .pre_weight = arguments.weight}));
    if (rank.is_last()) arguments.pre_weight = arguments.weight;
    EXPECT_TRUE(fails([&] { call(rank, comm, arguments); }, ErrorCode::mismatch,
                      {"the pre_weight", "rank 1 has it"}));
    EXPECT_TRUE(trial.outputs_are_nan());
  });
}

}  // namespace
}  // namespace ub::test
