#include "adapters/conformance.hpp"

#ifdef WITH_RESOURCE
#include <userbuffers/memory_resource.hpp>

#include "adapters/thrust_user.hpp"
#endif

namespace ub::test {
namespace {

#ifdef WITH_RESOURCE

// The calls go through libcu++'s own type-erased reference, as RMM's do.
#if CCCL_VERSION >= 3001000
static_assert(cuda::mr::resource_with<MemoryResource, cuda::mr::device_accessible>);
#else
static_assert(cuda::mr::async_resource_with<MemoryResource, cuda::mr::device_accessible>);
#endif

Interface through_libcudacxx(const std::shared_ptr<Allocator>& allocator) {
  const auto resource = std::make_shared<MemoryResource>(*allocator);
#if CCCL_VERSION >= 3002000
  using Reference = cuda::mr::resource_ref<cuda::mr::device_accessible>;
  return {[allocator, resource](std::size_t bytes, std::size_t alignment, Stream stream) {
            return Reference(*resource).allocate(cuda::stream_ref(stream.handle()), bytes,
                                                 alignment);
          },
          [resource](void* block, Stream stream) {
            Reference(*resource).deallocate(cuda::stream_ref(stream.handle()), block, 0, 0);
          }};
#else
#if CCCL_VERSION >= 3001000
  using Reference = MemoryResource;
#else
  using Reference = cuda::mr::async_resource_ref<cuda::mr::device_accessible>;
#endif
  return {[allocator, resource](std::size_t bytes, std::size_t alignment, Stream stream) {
            return Reference(*resource).allocate_async(bytes, alignment,
                                                       cuda::stream_ref(stream.handle()));
          },
          [resource](void* block, Stream stream) {
            Reference(*resource).deallocate_async(block, 0, 0, cuda::stream_ref(stream.handle()));
          }};
#endif
}

INSTANTIATE_TEST_SUITE_P(MemoryResource, Conformance,
                         testing::ValuesIn(over_each_allocator("over", Subject::Refusal::bad_alloc,
                                                               through_libcudacxx)),
                         testing::PrintToStringParamName());

using Resource = OnEachBackend;
INSTANTIATE_TEST_SUITE_P(, Resource, each_backend(), testing::PrintToStringParamName());

TEST_P(Resource, ItsWaitingFormGivesMemoryThatIsReadyForAnyStream) {
  HeapAllocator allocator(*manager, rank->stream());
  HeapAllocator another(*manager, rank->stream());
  const MemoryResource resource(allocator);
  EXPECT_TRUE(resource == MemoryResource(allocator));
  EXPECT_FALSE(resource == MemoryResource(another));
  rank->delay(20ms);
  void* block = resource.allocate_sync(1000);
  EXPECT_TRUE(!rank->on_gpu() || gpu::is_idle(rank->stream()));
  EXPECT_TRUE(allocator.contains(block));
  resource.deallocate_sync(block, 1000);
  EXPECT_FALSE(allocator.contains(block));
}

using Thrust = Solo;

TEST_F(Thrust, KeepsItsVectorsAndTemporariesInTheHeap) {
  start(Backend::cuda);
  if (IsSkipped()) return;
  HeapAllocator allocator(*manager, rank->stream());
  constexpr int count = 1 << 20;
  EXPECT_EQ(sum_of_ones(allocator, count), count);
  EXPECT_GT(manager->usage().peak, count * sizeof(int));
  EXPECT_EQ(manager->usage().in_use, 0U);
}

#else

TEST(MemoryResource, Conforms) { GTEST_SKIP() << "it needs CUDA 12.6 or later"; }

#endif

}  // namespace
}  // namespace ub::test
