#include "adapters/conformance.hpp"

namespace ub::test {
namespace {

Interface directly(const std::shared_ptr<Allocator>& allocator) {
  return {[=](std::size_t bytes, std::size_t alignment, Stream stream) {
            return allocator->allocate(bytes, alignment, stream);
          },
          [=](void* block, Stream stream) { allocator->deallocate(block, stream); }};
}

Interface as_regions(UserBuffersManager& manager, Stream /*stream*/) {
  return {[&](std::size_t bytes, std::size_t alignment, Stream stream) {
            return manager.allocate(bytes, stream, {.alignment = alignment}).release();
          },
          [&](void* block, Stream stream) { manager.free(block, stream); }};
}

INSTANTIATE_TEST_SUITE_P(Allocator, Conformance,
                         testing::ValuesIn(over_each_allocator("over", Subject::Refusal::error,
                                                               directly)),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Manager, Conformance,
                         testing::ValuesIn(on_each_backend({{"regions", Subject::Refusal::error,
                                                             true, as_regions}})),
                         testing::PrintToStringParamName());

class EngineCalls : public OnEachBackend {
 protected:
  void for_each_allocator(const std::function<void(Allocator&)>& test) {
    HeapAllocator over_heap(*manager, rank->stream());
    DeviceAllocator plain(manager->device(), rank->stream());
    test(over_heap);
    test(plain);
  }

  testing::AssertionResult holds(const void* block, std::size_t bytes, int value) {
    return same_bytes(rank->download(block, bytes), Bytes(bytes, static_cast<std::byte>(value)));
  }
};
INSTANTIATE_TEST_SUITE_P(, EngineCalls, each_backend(), testing::PrintToStringParamName());

TEST_P(EngineCalls, MallocZeroesOnRequestAndFreeNullsThePointer) {
  for_each_allocator([&](Allocator& allocator) {
    for (int round = 0; round < 3; ++round) {  // Later rounds get dirty memory.
      auto* block = static_cast<float*>(allocator.malloc(1000, true));
      EXPECT_TRUE(holds(block, 1024, 0));
      allocator.memset(block, 9, 1024);
      EXPECT_TRUE(holds(block, 1024, 9));
      EXPECT_TRUE(allocator.contains(block));
      EXPECT_FALSE(allocator.contains(block + 1));
      const float* const address = block;
      allocator.free(&block);
      EXPECT_EQ(block, nullptr);
      EXPECT_FALSE(allocator.contains(address));
      allocator.free(&block);
    }
    EXPECT_EQ(allocator.malloc(0, true), nullptr);
  });
}

TEST_P(EngineCalls, ReMallocKeepsTheBlockOnlyForTheSameRoundedSize) {
  using enum Allocator::Resize;
  for_each_allocator([&](Allocator& allocator) {
    int unknown = 0;
    EXPECT_EQ(allocator.classify(&unknown, 1), increase);
    void* block = allocator.re_malloc(&unknown, 100);
    EXPECT_EQ(allocator.classify(block, 96), decrease);
    EXPECT_EQ(allocator.classify(block, 97), reuse);
    EXPECT_EQ(allocator.classify(block, 128), reuse);
    EXPECT_EQ(allocator.classify(block, 129), increase);

    allocator.memset(block, 5, 128);
    EXPECT_EQ(allocator.re_malloc(block, 128), block);
    EXPECT_TRUE(holds(block, 128, 5));
    EXPECT_EQ(allocator.re_malloc(block, 97, true), block);
    EXPECT_TRUE(holds(block, 128, 0));
    for (const std::size_t bytes : {4096, 32}) {
      void* next = allocator.re_malloc(block, bytes, true);
      EXPECT_FALSE(allocator.contains(block));
      EXPECT_EQ(allocator.classify(next, bytes), reuse);
      EXPECT_TRUE(holds(next, bytes, 0));
      block = next;
    }
    EXPECT_EQ(allocator.re_malloc(block, 0), nullptr);
    EXPECT_FALSE(allocator.contains(block));
  });
}

TEST_P(EngineCalls, BadCallsAreRefusedAndChangeNothing) {
  for_each_allocator([&](Allocator& allocator) {
    auto* block = static_cast<char*>(allocator.malloc(64));
    allocator.memset(block, 4, 64);
    char* inside = block + 32;
    const auto invalid = ErrorCode::invalid_argument;
    EXPECT_TRUE(fails([&] { allocator.free(&inside); }, invalid, {"no block"}));
    EXPECT_EQ(inside, block + 32);
    EXPECT_TRUE(fails([&] { allocator.memset(inside, 0, 33); }, invalid, {"past its block", "33"}));
    EXPECT_TRUE(fails([&] { allocator.memset(nullptr, 0, 1); }, invalid, {"null"}));
    EXPECT_TRUE(
        fails([&] { allocator.copy(block, inside, 40, rank->stream()); }, invalid, {"source"}));
    EXPECT_TRUE(fails([&] { (void)allocator.re_malloc(block, std::size_t{8} << 40); },
                      ErrorCode::out_of_memory));
    EXPECT_TRUE(allocator.contains(block));
    EXPECT_TRUE(holds(block, 64, 4));
  });
  EXPECT_TRUE(fails([] { DeviceAllocator{99}; }, ErrorCode::invalid_argument, {"device 99"}));
}

TEST_P(EngineCalls, AskingForLessWorksInAFullHeap) {
  HeapAllocator allocator(*manager, rank->stream());
  void* block = allocator.re_malloc(allocator.malloc(heap_bytes), 1000, true);
  EXPECT_TRUE(holds(block, 1000, 0));
  EXPECT_EQ(allocator.classify(block, 1000), Allocator::Resize::reuse);
  EXPECT_EQ(allocator.re_malloc(block, heap_bytes), block);
}

TEST_P(EngineCalls, AHeapAllocatorMayFallBackAndFreesWhatIsLeft) {
  {
    HeapAllocator allocator(*manager, rank->stream(), WhenFull::ordinary);
    EXPECT_TRUE(manager->find(allocator.malloc(heap_bytes)));
    const void* outside = allocator.malloc(1000, true);
    EXPECT_FALSE(manager->find(outside));
    EXPECT_TRUE(holds(outside, 1000, 0));
  }
  EXPECT_EQ(manager->usage().in_use, 0U);
  HeapAllocator allocator(*manager, rank->stream());
  manager.reset();
  EXPECT_TRUE(holds(allocator.malloc(1000, true), 1000, 0));
}

TEST_P(EngineCalls, ZeroingIsOrderedOnTheStreamThatIsSet) {
  if (!rank->on_gpu()) GTEST_SKIP() << "the host has no streams";
  for_each_allocator([&](Allocator& allocator) {
    allocator.set_stream(rank->stream(1));
    void* block = allocator.malloc(1024);
    rank->delay(30ms, 1);
    gpu::fill(block, 1, 1024, rank->stream(1));
    EXPECT_EQ(allocator.re_malloc(block, 1024, true), block);
    EXPECT_FALSE(gpu::is_idle(rank->stream(1)));
    allocator.synchronize(allocator.stream());
    EXPECT_TRUE(holds(block, 1024, 0));
  });
}

}  // namespace
}  // namespace ub::test
