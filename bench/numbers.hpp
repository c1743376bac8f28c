#pragma once

// One element of each type that the benchmark takes, converted slowly and plainly.

#include <cstdint>

#include <userbuffers/types.hpp>

namespace ub::bench {

inline bool is_fp8(DataType type) { return type == DataType::f8_e4m3 || type == DataType::f8_e5m2; }
inline bool is_unsigned(DataType type) {
  return type == DataType::u8 || type == DataType::u32 || type == DataType::u64;
}
inline bool is_integer(DataType type) {
  return is_unsigned(type) || type == DataType::i8 || type == DataType::i32 ||
         type == DataType::i64;
}

/// The element is in the low bytes. An integer rounds towards zero, and the others to nearest even.
std::uint64_t bits_of(DataType type, double value);
/// For a floating-point type.
double value_of(DataType type, std::uint64_t bits);

}  // namespace ub::bench
