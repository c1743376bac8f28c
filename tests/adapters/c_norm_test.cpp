// What the fused call's C struct has gained since its first release.

#include <cmath>

#include "adapters/c_support.hpp"

namespace ub::test {
namespace {

static_assert(UB_QUANTIZATION_MXFP8 == static_cast<int>(Quantization::mxfp8) &&
              UB_SCALES_PACKED == static_cast<int>(ScaleLayout::packed));

/// One row of a pair of ranks, in which all elements are alike. Its sum is 4.
struct Row {
  static constexpr std::size_t hidden = 128;

  explicit Row(CRank& own) : c(own) {
    arguments.rows = 1;
    arguments.hidden = hidden;
    arguments.type = UB_BF16;
    arguments.epsilon = 1e-20F;
    arguments.input = input.data();
    arguments.weight = weight.data();
    arguments.output = output.data();
    arguments.residual_out = residual_out.data();
  }

  [[nodiscard]] Guarded filled(double value) {
    return c.buffer(std::vector(hidden, value), DataType::bf16);
  }
  [[nodiscard]] static Bytes all(double value) {
    return encoded(DataType::bf16, std::vector(hidden, value));
  }
  [[nodiscard]] ub_status call() const {
    return ub_all_reduce_rms_norm(c.comm, &arguments, c.stream, nullptr);
  }

  CRank& c;
  Guarded input = filled(2);
  Guarded weight = filled(7);
  Guarded output = filled(0);
  Guarded residual_out = filled(0);
  ub_rms_norm_arguments arguments = sized<ub_rms_norm_arguments>();
};

TEST_P(Pair, TheCInterfaceHasAFirstNormAndAFinalize) {
  run([](const Rank& rank) {
    CRank c(rank);
    Row row(c);
    std::vector<double> experts(2 * Row::hidden, 8);
    std::fill_n(experts.begin(), Row::hidden, 1);
    const Guarded expert_rows = c.buffer(experts, DataType::bf16);
    const Guarded weights = c.buffer({0.5, NAN, 3});
    const Guarded indices(rank, c.manager, 3 * sizeof(std::int32_t));
    indices.load(bytes_of<std::int32_t>({1, -1, 0}));
    row.arguments.finalize_top_k = 3;
    row.arguments.finalize_expert_rows = expert_rows.data();
    row.arguments.finalize_expert_row_count = 2;
    row.arguments.finalize_row_indices = reinterpret_cast<const std::int32_t*>(indices.data());
    row.arguments.finalize_weights = reinterpret_cast<const float*>(weights.data());
    ok(row.call());
    EXPECT_TRUE(row.residual_out.holds(Row::all(2 * (0.5 * 8 + 3 * 1 + 2))));

    const Guarded pre_weight = row.filled(-5);
    row.arguments.pre_weight = pre_weight.data();
    ok(row.call());
    EXPECT_TRUE(row.residual_out.holds(Row::all(-5)));
    EXPECT_TRUE(row.output.holds(Row::all(-7)));
  });
}

TEST_P(Pair, TheCInterfaceHasE8M0Scales) {
  run([](const Rank& rank) {
    CRank c(rank);
    Row row(c);
    const Guarded quantized(rank, c.manager, Row::hidden);
    const Guarded scales(rank, c.manager, 4);
    quantized.clear();
    scales.clear();
    row.arguments.quantized = quantized.data();
    row.arguments.scales = scales.data();
    constexpr std::uint8_t scale = 127 - 6;  // 7 is 448 times 2^-6.

    row.arguments.quantization = UB_QUANTIZATION_MXFP8;
    ok(row.call());
    EXPECT_TRUE(quantized.holds(Bytes(Row::hidden, std::byte{0x7e})));
    EXPECT_TRUE(scales.holds(Bytes(4, std::byte{scale})));

    row.arguments.quantization = UB_QUANTIZATION_FP8_PER_GROUP;
    row.arguments.scale_layout = UB_SCALES_PACKED;
    scales.clear();
    ok(row.call());
    EXPECT_TRUE(scales.holds(bytes_of<std::uint8_t>({scale, 0, 0, 0})));
  });
}

TEST_P(Pair, TheFusedCallReadsNothingBeyondAnOlderCStruct) {
  run([](const Rank& rank) {
    CRank c(rank);
    Row row(c);
    row.arguments.pre_weight = row.weight.data();
    row.arguments.finalize_top_k = -1;
    row.arguments.reserved = 1;
    EXPECT_EQ(row.call(), UB_ERROR_UNSUPPORTED);

    row.arguments.struct_size = offsetof(ub_rms_norm_arguments, pre_weight);
    ok(row.call());
    EXPECT_TRUE(row.residual_out.holds(Row::all(4)));
    EXPECT_TRUE(row.output.holds(Row::all(7)));
  });
}

}  // namespace
}  // namespace ub::test
