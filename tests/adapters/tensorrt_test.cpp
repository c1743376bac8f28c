// Built once for each set of TensorRT headers that the option tensorrt_include_dirs names.

#include "adapters/conformance.hpp"
#include "support/scratch_file.hpp"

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

TEST_P(TensorRt, EitherReaderSeeksAndReadsIntoEitherMemoryAndFailsByItsResult) {
  using nvinfer1::SeekPosition;
  const Bytes contents = random_bytes(12'305);
  const ScratchFile file(contents);
  StreamReader plain(file.path());
  GdsStreamReader direct(file.path());
  const Region region = manager->allocate(contents.size(), rank->stream());
  cudaStream_t stream = rank->stream().handle();
  for (StreamReader* reader : std::to_array<StreamReader*>({&plain, &direct})) {
    TensorRtStreamReader adapter(*reader);
    nvinfer1::IStreamReaderV2& seen = adapter;
    Bytes head(8);
    EXPECT_EQ(seen.read(head.data(), 8, stream), 8);
    EXPECT_EQ(head, slice(contents, 0, 8));
    EXPECT_TRUE(seen.seek(-305, SeekPosition::kEND) && seen.seek(-1000, SeekPosition::kCUR));
    EXPECT_FALSE(seen.seek(-1, SeekPosition::kSET));
    EXPECT_TRUE(contains(adapter.last_error(), {file.path(), "before the start"}));
    EXPECT_EQ(seen.read(region.data(), -1, stream), -1);
    EXPECT_EQ(seen.read(region.data(), 5000, stream), 1305);
    EXPECT_TRUE(same_bytes(rank->download(region.data(), 1305), slice(contents, 11'000, 1305)));
    EXPECT_EQ(seen.read(region.data(), 1, stream), 0);
    reader->close();
    EXPECT_EQ(seen.read(region.data(), 1, stream), -1);
  }
}

#if NV_TENSORRT_MAJOR < 11
TEST(TensorRtLegacy, ReadsToTheEndAndKeepsTheCauseOfAFailure) {
  const ScratchFile file(random_bytes(100));
  StreamReader reader(file.path());
  TensorRtLegacyStreamReader adapter(reader);
  nvinfer1::IStreamReader& seen = adapter;
  EXPECT_EQ(seen.read(nullptr, 10), -1);
  EXPECT_TRUE(contains(adapter.last_error(), {"null"}));
  Bytes all(100);
  EXPECT_EQ(seen.read(all.data(), 200), 100);
  EXPECT_EQ(all, random_bytes(100));
}
#endif

#else

TEST(TensorRt, Conforms) { GTEST_SKIP() << "the option tensorrt_include_dirs names no headers"; }

#endif

}  // namespace
}  // namespace ub::test
