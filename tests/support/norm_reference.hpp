#pragma once

// The right answers of the fused call. Nothing here uses the library's arithmetic.

#include <gtest/gtest.h>

#include <userbuffers/rms_norm.hpp>

#include "support/reference.hpp"

namespace ub::test {

/// The nearest of the format's values, found by search. NaN has the code 0x7f in e4m3.
std::uint8_t to_e4m3(float value);
std::uint8_t to_e2m1(float value);

/// The operands of some rows. Those that a call does without are empty.
struct NormData {
  Bytes input;  ///< This rank's.
  Bytes sum;
  Bytes bias;
  Bytes residual;
  Bytes weight;
  float global_scale = 0;
};

// In these, only the members of `form` that are no pointers count.
Bytes new_residual(const RmsNormArguments& form, const NormData& data);

/// Each value is within one unit in the last place of the fp64 result, or four in f32. A row whose
/// squares could overflow fp32 is not judged.
testing::AssertionResult is_norm_of(const RmsNormArguments& form, const NormData& data,
                                    const Bytes& normed);

/// The elements that share a scale.
std::size_t group_of(const RmsNormArguments& form);
bool has_e8m0_scales(const RmsNormArguments& form);

struct Quantized {
  Bytes codes;
  Bytes scales;  ///< In row-major order.
};
Quantized quantize(const RmsNormArguments& form, float global_scale, const Bytes& normed);

/// The scales of `form.rows` rows in `form.scale_layout`, from their row-major order.
/// `gap` is what the call leaves alone.
Bytes lay_out(const RmsNormArguments& form, const Bytes& scales, std::byte gap);

}  // namespace ub::test
