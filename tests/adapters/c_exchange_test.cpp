#include "adapters/c_support.hpp"

namespace ub::test {
namespace {

static_assert(UB_U32 == static_cast<int>(DataType::u32) &&
              UB_U64 == static_cast<int>(DataType::u64) &&
              UB_PROD == static_cast<int>(ReduceOp::prod) &&
              UB_PREMUL_SUM == static_cast<int>(ReduceOp::premul_sum) &&
              UB_ALL_TO_ALL == static_cast<int>(Collective::all_to_all));

using Counts = std::array<size_t, 2>;

TEST_P(Pair, TheCInterfaceHasBothAllToAlls) {
  run([](const Rank& rank) {
    CRank c(rank);
    const bool is_first = rank.index() == 0;
    const Guarded input = is_first ? c.buffer({1, 2, 3, 4}) : c.buffer({10, 20, 30, 40});
    const Guarded output = c.buffer({0, 0, 0, 0});
    ok(ub_supports(c.comm, UB_ALL_TO_ALL, 2, UB_F32, nullptr));
    ok(ub_all_to_all(c.comm, input.data(), output.data(), 2, UB_F32, c.stream, nullptr));
    EXPECT_TRUE(output.holds(is_first ? floats({1, 2, 10, 20}) : floats({3, 4, 30, 40})));

    const Counts sent = is_first ? Counts{1, 3} : Counts{2, 0};
    const Counts received = is_first ? Counts{1, 2} : Counts{3, 0};
    const Guarded uneven = c.buffer({0, 0, 0});
    ok(ub_all_to_all_v(c.comm, input.data(), sent.data(), uneven.data(), received.data(), UB_F32,
                       c.stream, nullptr));
    EXPECT_TRUE(uneven.holds(is_first ? floats({1, 10, 20}) : floats({2, 3, 4})));
  });
}

TEST_P(Pair, TheCInterfaceScattersAndGathersUnevenParts) {
  run([](const Rank& rank) {
    CRank c(rank);
    const bool is_first = rank.index() == 0;
    const Counts counts{1, 3};
    const Guarded whole = is_first ? c.buffer({1, 20, 3, 40}) : c.buffer({10, 2, 30, 4});
    const Guarded part(rank, c.manager, 4 * counts[rank.index()]);
    part.clear();
    auto options = sized<ub_call_options>();
    options.op = UB_MAX;
    ok(ub_reduce_scatter_v(c.comm, whole.data(), part.data(), counts.data(), UB_F32, c.stream,
                           &options));
    EXPECT_TRUE(part.holds(is_first ? floats({10}) : floats({20, 30, 40})));
    ok(ub_all_gather_v(c.comm, part.data(), whole.data(), counts.data(), UB_F32, c.stream,
                       nullptr));
    EXPECT_TRUE(whole.holds(floats({10, 20, 30, 40})));
  });
}

TEST_P(Pair, NullCountsFromCCountAsOneRefusal) {
  run([](const Rank& rank) {
    const Counts none{};
    expect_counted_refusal(
        rank,
        [](const CRank& c) {
          return ub_all_gather_v(c.comm, nullptr, nullptr, nullptr, UB_F32, c.stream, nullptr);
        },
        "counts is NULL");
    expect_counted_refusal(
        rank,
        [](const CRank& c) {
          return ub_reduce_scatter_v(c.comm, nullptr, nullptr, nullptr, UB_F32, c.stream, nullptr);
        },
        "counts is NULL");
    expect_counted_refusal(
        rank,
        [&](const CRank& c) {
          const size_t* sent = rank.is_last() ? nullptr : none.data();
          return ub_all_to_all_v(c.comm, nullptr, sent, nullptr, nullptr, UB_F32, c.stream,
                                 nullptr);
        },
        "_counts is NULL");
  });
}

TEST_P(Pair, TheCInterfaceMultipliesAndTakesAScaleAsItIs) {
  run([](const Rank& rank) {
    CRank c(rank);
    const Guarded input = rank.index() == 0 ? c.buffer({1, 2}) : c.buffer({10, 20});
    const Guarded output = c.buffer({7, 7});
    const auto reduces_to = [&](ub_reduce_op op, double scale, const Bytes& expected) {
      const ub_call_options options{sizeof options, 0, op, 0, scale};
      ok(ub_all_reduce(c.comm, input.data(), output.data(), 2, UB_F32, c.stream, &options));
      return output.holds(expected);
    };
    EXPECT_TRUE(reduces_to(UB_PROD, 0, floats({10, 40})));
    EXPECT_TRUE(reduces_to(UB_PREMUL_SUM, 0.5, floats({5.5, 11})));
    EXPECT_TRUE(reduces_to(UB_PREMUL_SUM, 0, floats({0, 0})));
  });
}

TEST_P(Pair, TheCInterfaceComparesUnsignedIntegersWithoutASign) {
  run([](const Rank& rank) {
    CRank c(rank);
    auto options = sized<ub_call_options>();
    options.op = UB_MAX;
    const Guarded data(rank, c.manager, 8);
    for (const auto& [type, count] : {std::pair(UB_U32, 2), std::pair(UB_U64, 1)}) {
      data.load(Bytes(8, rank.index() == 0 ? std::byte{0x01} : std::byte{0xf0}));
      ok(ub_all_reduce(c.comm, data.data(), data.data(), count, type, c.stream, &options));
      EXPECT_TRUE(data.holds(Bytes(8, std::byte{0xf0})));
    }
  });
}

TEST_P(Pair, CallOptionsFromBeforeTheScaleStillWork) {
  run([](const Rank& rank) {
    CRank c(rank);
    const Guarded data = rank.index() == 0 ? c.buffer({1, 20}) : c.buffer({10, 2});
    // What follows the older struct in memory differs by rank, and must not be read.
    const ub_call_options older{offsetof(ub_call_options, scale), 7, UB_MAX, 0, 3.0 + rank.index()};
    ok(ub_all_reduce(c.comm, data.data(), data.data(), 2, UB_F32, c.stream, &older));
    EXPECT_TRUE(data.holds(floats({10, 20})));
  });
}

}  // namespace
}  // namespace ub::test
