#pragma once

// What a call may ask for, apart from its buffers. `supports` and the calls share these judges.

#include <array>
#include <cstddef>
#include <string_view>

#include <userbuffers/communicator.hpp>

namespace ub::detail {

inline constexpr std::array reducible_types{DataType::f32, DataType::f16, DataType::bf16,
                                            DataType::f64, DataType::i32, DataType::i64};
inline constexpr std::array normed_types{DataType::f32, DataType::f16, DataType::bf16};

Support judge(Collective collective, std::size_t count, DataType type, const CallOptions& options,
              int world_size);
Support judge(const RmsNormArguments& arguments, const CallOptions& options);
Support judge_rows(std::size_t rows, std::size_t hidden, DataType type, const CallOptions& options);

/// These throw `invalid_argument`.
void require(const Support& support);
void check_rank(std::string_view argument, int rank, int world_size);

/// The elements that share a scale, or 0 where no scales are written.
std::size_t group_size(const RmsNormArguments& arguments);

}  // namespace ub::detail
