#include "adapters/c_support.hpp"

namespace ub::test {
namespace {

/// Each rank has two of the experts.
constexpr ub_expert_layout layout{sizeof layout, 2, 4, 2};

/// Rank 0 has a token for both ranks and a token for rank 1. Rank 1 has one token, for rank 0.
template <class Id>
void exchange_tokens(CRank& c, ub_data_type id_type) {
  const bool is_first = c.rank.index() == 0;
  const Guarded expert_ids(c.rank, c.manager, 4 * sizeof(Id));
  expert_ids.load(is_first ? bytes_of<Id>({1, 2, 3, -1}) : bytes_of<Id>({0, 0, 9, 9}));
  const Guarded received_ids(c.rank, c.manager, 8 * sizeof(Id));
  received_ids.clear();
  const Guarded states = is_first ? c.buffer({1, 2, 3, 4}) : c.buffer({5, 6});
  const Guarded scales = is_first ? c.buffer({10, 20}) : c.buffer({30});
  const Guarded received_states = c.buffer(std::vector<double>(8, 0));
  const Guarded received_scales = c.buffer(std::vector<double>(4, 0));
  size_t routing_bytes = 0;
  ok(ub_routing_bytes(c.comm, &layout, &routing_bytes));
  EXPECT_EQ(routing_bytes, c.object.routing_bytes({2, 4, 2}));
  const Guarded routing(c.rank, c.manager, routing_bytes);

  auto dispatch = sized<ub_dispatch_arguments>();
  dispatch.layout = &layout;
  dispatch.tokens = is_first ? 2 : 1;
  dispatch.expert_ids = expert_ids.data();
  dispatch.received_ids = received_ids.data();
  dispatch.id_type = id_type;
  dispatch.payloads[0] = {states.data(), received_states.data(), 8};
  dispatch.payloads[3] = {scales.data(), received_scales.data(), 4};
  dispatch.routing = routing.data();
  ok(ub_dispatch(c.comm, &dispatch, c.stream, nullptr));
  EXPECT_TRUE(received_ids.holds(is_first ? bytes_of<Id>({1, 2, -1, -1, 0, 0, -1, -1})
                                          : bytes_of<Id>({1, 2, 3, -1, -1, -1, -1, -1})));
  EXPECT_TRUE(received_states.holds(is_first ? floats({1, 2, 0, 0, 5, 6, 0, 0})
                                             : floats({1, 2, 3, 4, 0, 0, 0, 0})));
  EXPECT_TRUE(received_scales.holds(is_first ? floats({10, 0, 30, 0}) : floats({10, 20, 0, 0})));

  const DataType type = DataType::bf16;
  const Guarded results =
      is_first ? c.buffer({1, 2, 3, 4}, type) : c.buffer({10, 20, 30, 40}, type);
  const Guarded output(c.rank, c.manager, 2 * dispatch.tokens);
  output.clear();
  const ub_combine_arguments combine{
      sizeof combine, &layout, dispatch.tokens, routing.data(), results.data(), output.data(), 1,
      UB_BF16,        0};
  ok(ub_combine(c.comm, &combine, c.stream, nullptr));
  EXPECT_TRUE(output.holds(is_first ? encoded(type, {11, 20}) : encoded(type, {3})));
}

TEST_P(Pair, TheCInterfaceDispatchesAndCombinesWithIdsOfEitherWidth) {
  run([](const Rank& rank) {
    CRank c(rank);
    exchange_tokens<std::int32_t>(c, 0);
    exchange_tokens<std::int64_t>(c, UB_I64);
  });
}

TEST_P(Pair, AnExchangeOfTokensFromCWithoutItsStructsCountsAsARefusal) {
  run([](const Rank& rank) {
    const auto dispatch = sized<ub_dispatch_arguments>();
    expect_counted_refusal(
        rank, [&](const CRank& c) { return ub_dispatch(c.comm, &dispatch, c.stream, nullptr); },
        "layout is NULL");
    expect_counted_refusal(
        rank, [](const CRank& c) { return ub_combine(c.comm, nullptr, c.stream, nullptr); },
        "arguments is NULL");
  });
}

}  // namespace
}  // namespace ub::test
