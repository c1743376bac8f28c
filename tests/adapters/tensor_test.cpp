#include <thread>

#include "adapters/conformance.hpp"

#if __has_include(<dlpack/dlpack.h>)
#include <userbuffers/dlpack.hpp>
#define WITH_DLPACK
#endif

namespace ub::test {
namespace {

using Shape = std::vector<std::int64_t>;
Shape listed(std::span<const std::int64_t> values) { return {values.begin(), values.end()}; }

using Tensors = OnEachBackend;
INSTANTIATE_TEST_SUITE_P(, Tensors, each_backend(), testing::PrintToStringParamName());

TEST_P(Tensors, AreContiguousOverARegionWhateverTheirShape) {
  struct Case {
    Shape shape, strides;
    DataType type;
    std::size_t count, bytes;
  };
  for (const Case& one : std::vector<Case>{{{2, 3, 5}, {15, 5, 1}, DataType::bf16, 30, 60},
                                           {{}, {}, DataType::f64, 1, 8},
                                           {{4, 0, 7}, {7, 7, 1}, DataType::f32, 0, 0},
                                           {{3}, {1}, DataType::f4_e2m1, 3, 2}}) {
    const Tensor tensor(*manager, one.shape, one.type, rank->stream());
    EXPECT_EQ(listed(tensor.shape()), one.shape);
    EXPECT_EQ(listed(tensor.strides()), one.strides);
    EXPECT_EQ(tensor.count(), one.count);
    EXPECT_EQ(tensor.bytes(), one.bytes);
    EXPECT_EQ(tensor.device(), manager->device());
    EXPECT_EQ(manager->find(tensor.data()).value_or(Descriptor()).size, one.bytes);
  }
  EXPECT_EQ(manager->usage().in_use, 0U);
}

TEST_P(Tensors, MayHaveMoreThanTwoToTheThirtyOneElements) {
  constexpr std::int64_t row = (std::int64_t{1} << 31) + 2;
  manager->reserve(row / 2);
  const Tensor tensor(*manager, {1, row}, DataType::f4_e2m1, rank->stream());
  EXPECT_EQ(tensor.count(), row);
  EXPECT_EQ(listed(tensor.strides()), (Shape{row, 1}));
  void* last = static_cast<std::byte*>(tensor.data()) + row / 2 - 1;
  rank->upload(last, {std::byte{0x5a}});
  EXPECT_EQ(rank->download(last, 1), Bytes{std::byte{0x5a}});
}

TEST_P(Tensors, RefuseNegativeAndOverflowingShapes) {
  constexpr std::int64_t large = std::int64_t{1} << 32;
  const auto refused = [&](const Shape& shape, std::initializer_list<std::string> words,
                           DataType type = DataType::f64) {
    return fails([&] { Tensor(*manager, shape, type); }, ErrorCode::invalid_argument, words);
  };
  EXPECT_TRUE(refused({2, -1}, {"[2, -1]", "negative"}));
  EXPECT_TRUE(refused({-2, 0, -2}, {"negative"}));
  EXPECT_TRUE(refused({large, large}, {"overflows"}));
  EXPECT_TRUE(refused({0, large, large}, {"overflows"}));
  EXPECT_TRUE(refused({large << 29}, {"overflows"}));
  EXPECT_TRUE(refused({1}, {"99"}, static_cast<DataType>(99)));
  EXPECT_TRUE(
      fails([&] { Tensor(*manager, {large}, DataType::u8, {}, {.when_full = WhenFull::empty}); },
            ErrorCode::out_of_memory));
  EXPECT_EQ(manager->usage().peak, 0U);
}

TEST_P(Tensors, TakeARegionOnlyIfItFits) {
  Region region = manager->allocate(100, rank->stream());
  const void* data = region.data();
  const auto over = [&](const UserBuffersManager& owner, std::int64_t count) {
    return Tensor(owner, std::move(region), {count}, DataType::f32);
  };
  EXPECT_TRUE(fails([&] { over(*manager, 26); }, ErrorCode::invalid_argument, {"104", "100"}));
  EXPECT_TRUE(fails([&] { over(rank->manager(), 1); }, ErrorCode::invalid_argument, {"another"}));
  EXPECT_EQ(over(*manager, 25).data(), data);
  EXPECT_EQ(manager->usage().in_use, 0U);
}

#ifdef WITH_DLPACK

TEST_P(Tensors, GoThroughDlpackAndItsDeleterDropsTheRegion) {
  const auto check = [&](auto* managed) {
    const DLTensor& view = managed->dl_tensor;
    EXPECT_EQ(manager->find(view.data).value_or(Descriptor()).size, 12U);
    EXPECT_EQ(view.byte_offset, 0U);
    EXPECT_EQ(view.device.device_type, rank->on_gpu() ? kDLCUDA : kDLCPU);
    EXPECT_EQ(view.device.device_id, 0);
    EXPECT_EQ(Shape(view.shape, view.shape + view.ndim), (Shape{2, 3}));
    EXPECT_EQ(Shape(view.strides, view.strides + view.ndim), (Shape{3, 1}));
    std::thread(managed->deleter, managed).join();
    EXPECT_EQ(manager->usage().in_use, 0U);
  };
  check(to_dlpack(Tensor(*manager, {2, 3}, DataType::bf16, rank->stream())));
#ifdef DLPACK_MAJOR_VERSION
  auto* versioned = to_dlpack_versioned(Tensor(*manager, {2, 3}, DataType::bf16, rank->stream()));
  EXPECT_EQ(versioned->version.major, 1U);
  EXPECT_EQ(versioned->flags, 0U);
  check(versioned);
#endif
}

TEST_P(Tensors, OfFourBitsGoThroughDlpackInPairs) {
  DLManagedTensor* managed =
      to_dlpack(Tensor(*manager, {2, 3, 8}, DataType::f4_e2m1, rank->stream()));
  const DLTensor& view = managed->dl_tensor;
  EXPECT_EQ(std::pair(int{view.dtype.bits}, int{view.dtype.lanes}), std::pair(4, 2));
  EXPECT_EQ(Shape(view.shape, view.shape + view.ndim), (Shape{2, 3, 4}));
  EXPECT_EQ(Shape(view.strides, view.strides + view.ndim), (Shape{12, 4, 1}));
  managed->deleter(managed);
}

TEST_P(Tensors, HaveDlpacksCodeForEachType) {
  using enum DataType;
  const std::map<DataType, std::pair<int, int>> codes{
      {f32, {kDLFloat, 32}},
      {f16, {kDLFloat, 16}},
      {bf16, {kDLBfloat, 16}},
      {f64, {kDLFloat, 64}},
      {i32, {kDLInt, 32}},
      {i64, {kDLInt, 64}},
      {i8, {kDLInt, 8}},
      {u8, {kDLUInt, 8}},
      {u32, {kDLUInt, 32}},
      {u64, {kDLUInt, 64}},
#if DLPACK_MAJOR_VERSION * 100 + DLPACK_MINOR_VERSION >= 101
      {boolean, {kDLBool, 8}},
      {f8_e4m3, {kDLFloat8_e4m3fn, 8}},
      {f8_e5m2, {kDLFloat8_e5m2, 8}},
      {f4_e2m1, {kDLFloat4_e2m1fn, 4}},
#endif
  };
  for (const auto& [type, code] : codes) {
    for (const Shape& shape : {Shape{}, Shape{0}}) {
      DLManagedTensor* managed = to_dlpack(Tensor(*manager, shape, type, rank->stream()));
      const DLDataType seen = managed->dl_tensor.dtype;
      EXPECT_EQ(std::pair(int{seen.code}, int{seen.bits}), code);
      EXPECT_EQ(seen.lanes, type == f4_e2m1 && !shape.empty() ? 2 : 1);
      EXPECT_EQ(managed->dl_tensor.ndim, shape.size());
      managed->deleter(managed);
    }
  }
}

#else

TEST_P(Tensors, GoThroughDlpack) { GTEST_SKIP() << "there is no dlpack/dlpack.h"; }

#endif

}  // namespace
}  // namespace ub::test
