#include <cmath>
#include <cstring>

#include "base/names.hpp"
#include "protocol/numeric/reduction.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

constexpr std::array all_ops{ReduceOp::sum, ReduceOp::avg, ReduceOp::min, ReduceOp::max};

/// Reduces the given bytes in place, and gives what came out.
Bytes reduced(const Rank& rank, UserBuffersManager& manager, Communicator& comm, DataType type,
              ReduceOp op, const Bytes& input) {
  const Region region = manager.allocate(input.size(), rank.stream());
  rank.upload(region.data(), input);
  comm.all_reduce(region.data(), region.data(), input.size() / width_of(type), type, rank.stream(),
                  options_of(op));
  comm.synchronize(rank.stream());
  return rank.download(region.data(), input.size());
}

TEST_P(AnyWorld, EveryTypeAndOpMatchesTheReferenceUnderEachAlgorithm) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::size_t variety = 0;
    for (const Algorithm algorithm : algorithms) {
      Communicator comm(manager, {.algorithm = algorithm});
      for (const DataType type : detail::reducible_types) {
        for (const ReduceOp op : ops_of(type)) {
          for (const std::size_t count : {3, 4501}) {
            const Message message{count, type, op, ++variety};
            EXPECT_TRUE(Trial(rank, manager, message, Placing::mixed(rank, variety / 3)).run(comm));
          }
        }
      }
    }
  });
}

TEST_P(Pair, EveryPairOfEightBitValuesReducesAsTheReferenceDoes) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    std::vector inputs(2, Bytes(1 << 16));
    for (std::size_t i = 0; i < inputs[0].size(); ++i) {
      inputs[0][i] = static_cast<std::byte>(i);
      inputs[1][i] = static_cast<std::byte>(i >> 8);
    }
    for (const DataType type : {DataType::f8_e4m3, DataType::f8_e5m2, DataType::i8, DataType::u8}) {
      for (const ReduceOp op : ops_of(type)) {
        EXPECT_TRUE(same_bytes(reduced(rank, manager, comm, type, op, inputs[rank.index()]),
                               reduce(type, op, inputs, rank.layout())))
            << detail::name_of(type) << ' ' << detail::name_of(op);
      }
    }
  });
}

TEST_P(Pair, AScaleMustAgreeAndIsOnlyForThePremultipliedSumOfFloats) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    const auto sum = [&](DataType type, ReduceOp op, double scale) {
      return [&comm, &rank, type, op, scale] {
        comm.all_reduce(nullptr, nullptr, 0, type, rank.stream(), {.op = op, .scale = scale});
        comm.synchronize(rank.stream());
      };
    };
    constexpr ErrorCode refused = ErrorCode::invalid_argument;
    EXPECT_TRUE(
        fails(sum(DataType::f32, ReduceOp::sum, 2), refused, {"only for the op premul_sum"}));
    EXPECT_TRUE(fails(sum(DataType::i32, ReduceOp::premul_sum, 2), refused, {"floating", "i32"}));
    EXPECT_TRUE(fails(sum(DataType::f32, ReduceOp::premul_sum, 1e39), refused, {"not finite"}));
    EXPECT_TRUE(fails(sum(DataType::f64, ReduceOp::premul_sum, NAN), refused, {"not finite"}));
    EXPECT_TRUE(fails(sum(DataType::boolean, ReduceOp::avg, 1), refused, {"no op avg"}));
    EXPECT_TRUE(fails(sum(DataType::f32, ReduceOp::premul_sum, 0.5 + rank.index()),
                      ErrorCode::mismatch, {"the scale", "rank 0 has 0.5", "rank 1 has 1.5"}));
  });
}

TEST_P(AnyWorld, AnyCountWorksAtAnyAlignmentFromAnyMemory) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::size_t variety = 0;
    for (const Algorithm algorithm : algorithms) {
      auto comm = sized_communicator(manager, rank.cramped_sizing(), {.algorithm = algorithm});
      for (const std::size_t count : {0, 1, 7, 127, 129, 769, 2880, 3584, 16384}) {
        for (const DataType type : {DataType::bf16, DataType::f64}) {
          // Aligned, a view one element in, and no alignment at all.
          for (const std::size_t shift : {std::size_t{0}, width_of(type), std::size_t{1}}) {
            Placing placing = Placing::mixed(rank, ++variety);
            placing.input_shift = shift * (rank.index() % 3);
            placing.output_shift = rank.is_last() ? shift : 0;
            EXPECT_TRUE(
                Trial(rank, manager, {count, type, ReduceOp::sum, variety}, placing).run(comm));
          }
        }
      }
    }
  });
}

TEST_P(AnyWorld, PacketsInTwoStepsTakeEveryTypeAndOpWithShortAndEmptySlices) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    std::size_t variety = 0;
    // A message that outgrows the scratch takes two steps. In the larger, a thread has many turns.
    for (const std::size_t capacity : {256, 16 << 10}) {
      detail::Sizing sizing = rank.cramped_sizing();
      sizing.packet_capacity = capacity;
      auto comm = sized_communicator(
          manager, sizing, {.algorithm = Algorithm::packet, .max_blocks = capacity == 256 ? 3 : 1});
      const std::size_t most = capacity / 2 * rank.size();
      for (const DataType type : detail::reducible_types) {
        for (const std::size_t count :
             {capacity / width_of(type) + 1, most / width_of(type) - 1, most / width_of(type)}) {
          ++variety;
          Placing placing = Placing::mixed(rank, variety);
          placing.input_shift = rank.index() == 0 ? variety % 4 : 0;
          placing.output_shift = rank.is_last() ? variety % 5 : 0;
          const Message message{count, type, ops_of(type)[variety % ops_of(type).size()], variety};
          EXPECT_TRUE(Trial(rank, manager, message, placing).run(comm));
        }
      }
    }
  });
}

TEST_P(AnyWorld, MessagesLargerThanTheScratchAreRight) {
  run([](const Rank& rank) {
    auto manager = rank.manager(40 << 20);
    Communicator comm(manager);
    const std::size_t count = rank.on_gpu() ? (9 << 20) + 3 : many;
    for (const std::size_t variety : {0, 1, 2}) {
      const Message message{count, DataType::bf16, all_ops[variety], variety};
      EXPECT_TRUE(Trial(rank, manager, message, Placing::mixed(rank, variety)).run(comm));
    }
  });
}

TEST_P(Peers, EverySixteenBitPatternIsLegalInBothHalvesOfAWord) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    detail::Sizing sizing = detail::default_sizing(manager.backend(), rank.size());
    sizing.packet_capacity = 512 << 10;
    // An odd number of patterns, twice over. Rank 0 has them in order and the others shuffled.
    std::vector<Bytes> inputs(rank.size(), Bytes(std::size_t{4} * 65537));
    for (std::size_t peer = 0; peer < inputs.size(); ++peer) {
      for (std::size_t i = 0; i < inputs[peer].size() / 2; ++i) {
        const auto bits = static_cast<std::uint16_t>(i % 65537 * (1 + 40502 * peer) + peer / 2);
        std::memcpy(&inputs[peer][2 * i], &bits, 2);
      }
    }
    auto by_packets = sized_communicator(manager, sizing, {.algorithm = Algorithm::packet});
    auto in_two_shots = sized_communicator(manager, sizing, {.algorithm = Algorithm::two_shot});
    for (const DataType type : {DataType::f16, DataType::bf16}) {
      for (const ReduceOp op : all_ops) {
        const Bytes expected = reduce(type, op, inputs, rank.layout());
        for (Communicator* comm : {&by_packets, &in_two_shots}) {
          EXPECT_TRUE(
              same_bytes(reduced(rank, manager, *comm, type, op, inputs[rank.index()]), expected));
        }
      }
    }
  });
}

TEST_P(Pair, EveryPairOfSpecialFloatsIsRightInALongMessageToo) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    // Zeros, subnormals, the largest, infinities, and NaNs with a payload, quiet and signalling.
    constexpr std::array<std::uint32_t, 12> specials{
        0,          0x80000000, 1,          0x807fffff, 0x7f7fffff, 0xff7fffff,
        0x7f800000, 0xff800000, 0x7fc00001, 0xffc12345, 0x7f800001, 0x3f800001};
    std::vector<Bytes> inputs(2);
    for (std::size_t i = 0; i < 4 * specials.size() * specials.size(); ++i) {
      for (const std::size_t peer : {0, 1}) {
        const std::size_t which = (peer == 0 ? i : i / specials.size()) % specials.size();
        const auto bytes = std::as_bytes(std::span(specials).subspan(which, 1));
        inputs[peer].insert(inputs[peer].end(), bytes.begin(), bytes.end());
      }
    }
    for (const Algorithm algorithm : algorithms) {
      Communicator comm(manager, {.algorithm = algorithm});
      for (const ReduceOp op : all_ops) {
        EXPECT_TRUE(
            same_bytes(reduced(rank, manager, comm, DataType::f32, op, inputs[rank.index()]),
                       reduce(DataType::f32, op, inputs, rank.layout())));
      }
    }
  });
}

TEST_P(Peers, SumsGoInRankOrderAndThenInNodeOrderAndRoundOnce) {
  run([](const Rank& rank) {
    auto manager = rank.manager();
    const double ones = rank.size() - 1;
    for (const Algorithm algorithm : algorithms) {
      Communicator comm(manager, {.algorithm = algorithm});
      const auto sum = [&](DataType type, double first, double others) {
        return reduced(rank, manager, comm, type, ReduceOp::sum,
                       encoded(type, {rank.index() == 0 ? first : others}));
      };
      // In bf16, each 1 would be lost. In f32 it is, unless the ones are added up first.
      EXPECT_EQ(sum(DataType::bf16, 256, 1), encoded(DataType::bf16, {256 + ones}));
      const bool has_a_node_of_two_ones = rank.layout() == "aabb";
      EXPECT_EQ(sum(DataType::f32, 0x1p24, 1),
                encoded(DataType::f32, {0x1p24 + (has_a_node_of_two_ones ? 2 : 0)}));
      EXPECT_EQ(sum(DataType::f64, 0x1p24, 1), encoded(DataType::f64, {0x1p24 + ones}));
      EXPECT_EQ(sum(DataType::f32, -0.0, -0.0), encoded(DataType::f32, {-0.0}));
      EXPECT_EQ(sum(DataType::f32, 0x1p-149, 0x1p-149),
                encoded(DataType::f32, {0x1p-149 * rank.size()}));
      EXPECT_EQ(sum(DataType::f64, INFINITY, -INFINITY), encoded(DataType::f64, {NAN}));
    }
  });
}

TEST_P(Peers, ARowHasTheSameBitsInEveryBatchUnderEveryAlgorithm) {
  run([](const Rank& rank) {
    auto manager = rank.manager(33 << 20);
    const Message row{4096, DataType::bf16, ReduceOp::sum, 5};
    const Bytes alone = row.expected(rank.layout());
    for (const Algorithm algorithm :
         {Algorithm::automatic, Algorithm::packet, Algorithm::two_shot}) {
      Communicator comm(manager, {.algorithm = algorithm});
      for (const std::size_t rows : {1, 7, 64, 4096}) {
        const Bytes batch = repeat(row.input(rank.index()), rows * row.bytes());
        EXPECT_TRUE(same_bytes(reduced(rank, manager, comm, row.type, row.op, batch),
                               repeat(alone, batch.size())));
      }
    }
  });
}

TEST_P(Pair, CountsBeyondThirtyOneBitsWork) {
  const std::size_t memory = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  if (memory < std::size_t{32} << 30) GTEST_SKIP() << "it takes 9 GiB, so it wants a host with 32";
  run([](const Rank& rank) {
    const Message tile{Message::period * 4096, DataType::bf16, ReduceOp::sum, 9};
    constexpr std::size_t tiles = 129;
    static_assert(tiles * Message::period * 4096 > std::size_t{1} << 31);
    auto manager = rank.manager(tiles * tile.bytes());
    Communicator comm(manager);
    const Region region = manager.allocate(tiles * tile.bytes(), rank.stream());
    const auto part = [&](std::size_t i) {
      return static_cast<std::byte*>(region.data()) + i * tile.bytes();
    };
    const Bytes input = tile.input(rank.index());
    for (std::size_t i = 0; i < tiles; ++i) rank.upload(part(i), input);
    comm.all_reduce(region.data(), region.data(), tiles * tile.count, tile.type, rank.stream());
    comm.synchronize(rank.stream());
    const Bytes expected = tile.expected(rank.layout());
    for (std::size_t i = 0; i < tiles; i += 8) {
      EXPECT_TRUE(same_bytes(rank.download(part(i), tile.bytes()), expected)) << "tile " << i;
    }
  });
}

}  // namespace
}  // namespace ub::test
