#include "adapters/conformance.hpp"

#include <limits>
#include <random>

#include "bootstrap/threads.hpp"

namespace ub::test {

std::vector<Subject> on_each_backend(std::vector<Subject> subjects) {
  for (std::size_t i = 0, count = subjects.size(); i < count; ++i) {
    subjects.push_back(subjects[i]);
    subjects.back().backend = Backend::cuda;
  }
  return subjects;
}

std::vector<Subject> over_each_allocator(
    const std::string& name, Subject::Refusal refusal,
    const std::function<Interface(std::shared_ptr<Allocator>)>& adapt) {
  return on_each_backend(
      {{name + "_heap", refusal, true,
        [=](UserBuffersManager& manager, Stream stream) {
          return adapt(std::make_shared<HeapAllocator>(manager, stream));
        }},
       {name + "_plain", refusal, false, [=](UserBuffersManager& manager, Stream stream) {
          return adapt(std::make_shared<DeviceAllocator>(manager.device(), stream));
        }}});
}

namespace {

TEST_P(Conformance, BlocksAreAlignedAndDisjointAndHoldTheirBytes) {
  std::vector<std::pair<void*, Bytes>> blocks;
  for (const std::size_t alignment : {0, 1, 256, 512, 4096}) {
    for (const std::size_t bytes : {1, 257, 100'000}) {
      void* block = subject.allocate(bytes, alignment, rank->stream());
      ASSERT_NE(block, nullptr);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % std::max<std::size_t>(alignment, 256),
                0U);
      EXPECT_EQ(manager->find(block).has_value(), GetParam().is_in_heap);
      blocks.emplace_back(block, Bytes(bytes, static_cast<std::byte>(blocks.size())));
      rank->upload(block, blocks.back().second);
    }
  }
  for (const auto& [block, contents] : blocks) {
    EXPECT_TRUE(same_bytes(rank->download(block, contents.size()), contents));
    subject.deallocate(block, rank->stream());
  }
  EXPECT_EQ(manager->usage().in_use, 0U);
}

TEST_P(Conformance, ZeroBytesGiveNullAndNullMayBeFreed) {
  EXPECT_EQ(subject.allocate(0, 0, rank->stream()), nullptr);
  EXPECT_NO_THROW(subject.deallocate(nullptr, rank->stream()));
}

TEST_P(Conformance, TooMuchIsRefusedByItsOwnRuleAndNothingIsLost) {
  const Bytes contents(1000, std::byte{3});
  void* kept = subject.allocate(contents.size(), 0, rank->stream());
  rank->upload(kept, contents);
  constexpr std::size_t most = std::numeric_limits<std::size_t>::max();
  for (const std::size_t bytes :
       {GetParam().is_in_heap ? heap_bytes : std::size_t{8} << 40, most - 1, most}) {
    const auto ask = [&] { return subject.allocate(bytes, 4096, rank->stream()); };
    if (GetParam().refusal == Subject::Refusal::null) {
      EXPECT_EQ(ask(), nullptr);
    } else if (GetParam().refusal == Subject::Refusal::bad_alloc) {
      EXPECT_THROW(ask(), std::bad_alloc);
    } else {
      EXPECT_TRUE(fails(ask, ErrorCode::out_of_memory));
    }
  }
  EXPECT_TRUE(same_bytes(rank->download(kept, contents.size()), contents));
  subject.deallocate(kept, rank->stream());
  void* whole = subject.allocate(heap_bytes, 0, rank->stream());
  EXPECT_NE(whole, nullptr);
  subject.deallocate(whole, rank->stream());
}

TEST_P(Conformance, AnAlignmentThatIsNoPowerOfTwoIsRefused) {
  const auto ask = [&] { return subject.allocate(1, 768, rank->stream()); };
  if (GetParam().refusal == Subject::Refusal::null) {
    EXPECT_EQ(ask(), nullptr);
  } else {
    EXPECT_TRUE(fails(ask, ErrorCode::invalid_argument, {"768"}));
  }
}

TEST_P(Conformance, EightThreadsGetDisjointBlocksAndFreeEachOthers) {
  std::mutex mutex;
  std::map<std::uintptr_t, std::size_t> live;
  detail::run_together(8, [&](std::size_t thread) {
    std::mt19937 random(thread);
    for (int step = 0; step < 200; ++step) {
      const std::size_t bytes = 1 + random() % 5000;
      const auto block = reinterpret_cast<std::uintptr_t>(
          subject.allocate(bytes, std::size_t{256} << random() % 5, rank->stream()));
      std::unique_lock lock(mutex);
      const auto above = live.lower_bound(block);
      ASSERT_TRUE(above == live.end() || block + bytes <= above->first);
      ASSERT_TRUE(above == live.begin() ||
                  std::prev(above)->first + std::prev(above)->second <= block);
      live[block] = bytes;
      if (live.size() < 40) continue;
      const auto victim = live.extract(std::next(live.begin(), static_cast<int>(random() % 40)));
      lock.unlock();
      subject.deallocate(reinterpret_cast<void*>(victim.key()), rank->stream());
    }
  });
  for (const auto& [block, bytes] : live)
    subject.deallocate(reinterpret_cast<void*>(block), rank->stream());
  EXPECT_EQ(manager->usage().in_use, 0U);
}

TEST_P(Conformance, FreedMemoryStaysIntactUntilTheFreeingStreamGetsThere) {
  if (!rank->on_gpu()) GTEST_SKIP() << "the host has no streams";
  const auto copy = rank->ordinary(heap_bytes);
  void* first = subject.allocate(heap_bytes, 0, rank->stream(0));
  rank->upload(first, Bytes(heap_bytes, std::byte{1}));
  rank->delay(50ms, 1);
  gpu::copy(copy.get(), first, heap_bytes, rank->stream(1));
  subject.deallocate(first, rank->stream(1));

  void* second = subject.allocate(heap_bytes, 0, rank->stream(0));
  gpu::fill(second, 2, heap_bytes, rank->stream(0));
  subject.deallocate(second, rank->stream(0));
  gpu::synchronize(rank->stream(1));
  EXPECT_TRUE(same_bytes(rank->download(copy.get(), heap_bytes), Bytes(heap_bytes, std::byte{1})));
}

TEST_P(Conformance, WhatACaptureAllocatesIsTheGraphsOwn) {
  if (!rank->on_gpu()) GTEST_SKIP() << "the host has no graphs";
  const Stream stream = rank->stream();
  constexpr std::size_t bytes = heap_bytes / 2;
  const auto result = rank->ordinary(bytes);
  const gpu::Graph graph = gpu::capture(stream, [&] {
    for (const int value : {1, 2, 3}) {
      void* block = subject.allocate(bytes, 0, stream);
      gpu::fill(block, value, bytes, stream);
      gpu::copy(result.get(), block, bytes, stream);
      subject.deallocate(block, stream);
    }
  });
  void* later = subject.allocate(bytes, 0, stream);
  rank->upload(later, Bytes(bytes, std::byte{7}));
  graph(stream);
  EXPECT_TRUE(same_bytes(rank->download(result.get(), bytes), Bytes(bytes, std::byte{3})));
  EXPECT_TRUE(same_bytes(rank->download(later, bytes), Bytes(bytes, std::byte{7})));
  subject.deallocate(later, stream);
}

}  // namespace
}  // namespace ub::test
