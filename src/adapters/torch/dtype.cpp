#include "adapters/torch/dtype.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "adapters/torch/stable.hpp"
#include "base/format.hpp"

namespace ub::pytorch {
namespace {

struct Entry {
  std::int32_t code;
  std::string_view name;
  std::optional<DataType> type;
};

const auto& table() {
  static const auto entries = std::to_array<Entry>({
      {aoti_torch_dtype_bfloat16(), "bfloat16", DataType::bf16},
      {aoti_torch_dtype_float16(), "float16", DataType::f16},
      {aoti_torch_dtype_float32(), "float32", DataType::f32},
      {aoti_torch_dtype_float64(), "float64", DataType::f64},
      {aoti_torch_dtype_int32(), "int32", DataType::i32},
      {aoti_torch_dtype_int64(), "int64", DataType::i64},
      {aoti_torch_dtype_int8(), "int8", DataType::i8},
      {aoti_torch_dtype_uint8(), "uint8", DataType::u8},
      {aoti_torch_dtype_bool(), "bool", DataType::boolean},
      {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn", DataType::f8_e4m3},
      {aoti_torch_dtype_float8_e5m2(), "float8_e5m2", DataType::f8_e5m2},
      {torch_dtype_float4_e2m1fn_x2(), "float4_e2m1fn_x2", DataType::f4_e2m1},
      {torch_dtype_float8_e8m0fnu(), "float8_e8m0fnu", {}},
      {aoti_torch_dtype_float8_e4m3fnuz(), "float8_e4m3fnuz", {}},
      {aoti_torch_dtype_float8_e5m2fnuz(), "float8_e5m2fnuz", {}},
      {aoti_torch_dtype_int16(), "int16", {}},
      {aoti_torch_dtype_uint16(), "uint16", {}},
      {aoti_torch_dtype_uint32(), "uint32", DataType::u32},
      {aoti_torch_dtype_uint64(), "uint64", DataType::u64},
      {aoti_torch_dtype_complex32(), "complex32", {}},
      {aoti_torch_dtype_complex64(), "complex64", {}},
      {aoti_torch_dtype_complex128(), "complex128", {}},
  });
  return entries;
}

const Entry* entry_of(Dtype dtype) {
  const auto* found = std::ranges::find(table(), dtype.code, &Entry::code);
  return found == table().end() ? nullptr : found;
}

}  // namespace

Dtype Dtype::of(DataType type) { return {std::ranges::find(table(), type, &Entry::type)->code}; }

std::optional<DataType> Dtype::data_type() const {
  const Entry* entry = entry_of(*this);
  return entry == nullptr || entry->type == DataType::f4_e2m1 ? std::nullopt : entry->type;
}

std::size_t Dtype::size() const { return aoti_torch_dtype_element_size(code); }

std::string Dtype::name() const {
  const Entry* entry = entry_of(*this);
  return entry == nullptr ? fmt::format("number {}", code) : fmt::format("torch.{}", entry->name);
}

}  // namespace ub::pytorch
