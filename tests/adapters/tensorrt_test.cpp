// Built once for each set of TensorRT headers that the option tensorrt_include_dirs names.

#include "adapters/conformance.hpp"

#ifdef WITH_TENSORRT
#include <userbuffers/tensorrt.hpp>
#endif

namespace ub::test {
namespace {

#ifdef WITH_TENSORRT

Interface through_tensorrt(const std::shared_ptr<Allocator>& allocator) {
  const std::shared_ptr<nvinfer1::IGpuAllocator> adapter =
      std::make_shared<TensorRtAllocator>(*allocator);
  return {[allocator, adapter](std::size_t bytes, std::size_t alignment, Stream stream) {
            return adapter->allocateAsync(bytes, alignment, 0, stream.handle());
          },
          [adapter](void* block, Stream stream) {
            EXPECT_TRUE(adapter->deallocateAsync(block, stream.handle()));
          }};
}

INSTANTIATE_TEST_SUITE_P(TensorRt, Conformance,
                         testing::ValuesIn(over_each_allocator("over", Subject::Refusal::null,
                                                               through_tensorrt)),
                         testing::PrintToStringParamName());

using TensorRt = OnEachBackend;
INSTANTIATE_TEST_SUITE_P(, TensorRt, each_backend(), testing::PrintToStringParamName());

TEST_P(TensorRt, OnlyAResizableBlockIsReallocatedAndItKeepsItsContents) {
  HeapAllocator allocator(*manager);
  TensorRtAllocator adapter(allocator);
  cudaStream_t stream = rank->stream().handle();
  void* fixed = adapter.allocateAsync(1000, 0, 0, stream);
  EXPECT_EQ(adapter.reallocate(fixed, 0, 2000), nullptr);
  EXPECT_TRUE(contains(adapter.last_error(), {"resizable"}));
  EXPECT_TRUE(adapter.deallocateAsync(fixed, stream));

  Bytes contents = Message{few}.input(0);
  void* block = adapter.allocateAsync(
      contents.size(), 4096, 1U << static_cast<unsigned>(nvinfer1::AllocatorFlag::kRESIZABLE),
      stream);
  rank->upload(block, contents);
  for (const std::size_t size : {100'000, 100}) {
    EXPECT_EQ(adapter.reallocate(block, 4096, heap_bytes), nullptr);
    EXPECT_TRUE(contains(adapter.last_error(), {"the heap is full"}));
    block = adapter.reallocate(block, 4096, size);
    ASSERT_NE(block, nullptr);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % 4096, 0U);
    contents.resize(std::min(contents.size(), size));
    EXPECT_TRUE(same_bytes(rank->download(block, contents.size()), contents));
  }
  EXPECT_TRUE(adapter.deallocateAsync(block, stream));
  EXPECT_FALSE(adapter.deallocateAsync(block, stream));
  EXPECT_EQ(manager->usage().in_use, 0U);
}

TEST_P(TensorRt, TheSynchronousFormWaitsForTheMemorysLastUser) {
  HeapAllocator allocator(*manager);
  TensorRtAllocator adapter(allocator);
  void* block = adapter.allocateAsync(heap_bytes, 0, 0, rank->stream().handle());
  rank->delay(30ms);
  EXPECT_TRUE(adapter.deallocateAsync(block, rank->stream().handle()));
  EXPECT_EQ(adapter.allocate(heap_bytes, 0, 0), block);
  EXPECT_TRUE(!rank->on_gpu() || gpu::is_idle(rank->stream()));
  EXPECT_EQ(adapter.allocate(1, 0, 0), nullptr);
}

#else

TEST(TensorRt, Conforms) { GTEST_SKIP() << "the option tensorrt_include_dirs names no headers"; }

#endif

}  // namespace
}  // namespace ub::test
