// The heap's stream order, on streams whose progress the test decides.

#include <algorithm>

#include "memory/heap.hpp"
#include "support/expectations.hpp"

namespace ub::test {
namespace {

using detail::EventPointer;
using detail::StreamState;

Stream stream_number(std::uintptr_t number) { return reinterpret_cast<CUstream_st*>(number); }

class ScriptedStreams final : public detail::StreamDriver {
 public:
  struct Point final : detail::Event {
    [[nodiscard]] bool done() const override { return is_done; }
    Stream stream;
    bool is_done = false;
  };

  StreamState inspect(Stream stream) noexcept override {
    if (stream == capturing) return {StreamState::Mode::capturing, 1000};
    return {StreamState::Mode::eager, reinterpret_cast<std::uintptr_t>(stream.handle())};
  }
  EventPointer record(Stream stream) override {
    EXPECT_NE(stream, capturing);
    points.push_back(std::make_shared<Point>());
    points.back()->stream = stream;
    return points.back();
  }
  void wait(Stream stream, const detail::Event& event) override {
    waits.emplace_back(stream, dynamic_cast<const Point&>(event).stream);
  }
  void synchronize(Stream stream) override {
    for (const auto& point : points) point->is_done |= point->stream == stream;
  }
  void keep_until(std::vector<EventPointer> events, std::shared_ptr<void> owner) override {
    kept.emplace_back(std::move(events), std::move(owner));
  }
  void keep_for_graph(Stream /*stream*/, std::shared_ptr<void> owner) override {
    graph.push_back(std::move(owner));
  }

  std::optional<Stream> capturing;
  std::vector<std::shared_ptr<Point>> points;
  std::vector<std::pair<Stream, Stream>> waits;  ///< Who waited for whom.
  std::vector<std::pair<std::vector<EventPointer>, std::shared_ptr<void>>> kept;
  std::vector<std::shared_ptr<void>> graph;
};

class StreamOrder : public testing::Test {
 protected:
  static constexpr std::size_t half = 4096;
  using Waits = std::vector<std::pair<Stream, Stream>>;

  StreamOrder() {
    const auto memory = detail::host_driver().memory;
    heap = std::make_shared<detail::Heap>(detail::Driver{memory, streams});
    auto segment = memory->create_private(2 * half);
    weak_segment = segment;
    heap->add_segment(segment, 2 * half);
  }
  void TearDown() override { streams->graph.clear(); }

  [[nodiscard]] void* take(std::size_t bytes, Stream stream) const {
    return heap->allocate(bytes, stream, {.when_full = WhenFull::empty}).address;
  }

  const Stream a = stream_number(8);
  const Stream b = stream_number(16);
  std::shared_ptr<ScriptedStreams> streams = std::make_shared<ScriptedStreams>();
  std::shared_ptr<detail::Heap> heap;
  std::weak_ptr<detail::Memory> weak_segment;
};

TEST_F(StreamOrder, DroppedMemoryIsReusedAtOnceOnItsOwnStream) {
  void* first = take(half, a);
  heap->drop(first);
  EXPECT_EQ(take(half, a), first);
  EXPECT_EQ(streams->waits, Waits());
}

TEST_F(StreamOrder, AnotherStreamTakesIdleSpaceFirstAndThenWaitsOnTheDevice) {
  void* first = take(half, a);
  heap->drop(first);
  EXPECT_NE(take(half, b), first);
  EXPECT_EQ(streams->waits, Waits());
  EXPECT_EQ(take(half, b), first);
  EXPECT_EQ(streams->waits, (Waits{{b, a}}));
}

TEST_F(StreamOrder, FinishedWorkNeedsNoWait) {
  heap->drop(take(2 * half, a));
  streams->synchronize(a);
  EXPECT_NE(take(2 * half, b), nullptr);
  EXPECT_EQ(streams->waits, Waits());
}

TEST_F(StreamOrder, ALaterDropIsNotCoveredByAnEarlierOnesEvent) {
  void* first = take(half, a);
  void* second = take(half, a);
  heap->drop(first);
  streams->synchronize(a);
  heap->drop(second);
  EXPECT_EQ(take(2 * half, b), first);
  EXPECT_EQ(streams->waits, (Waits{{b, a}}));
}

TEST_F(StreamOrder, NeighboursOfDifferentStreamsMergeWhenTheyAreNeeded) {
  void* first = take(half, a);
  void* second = take(half, b);
  heap->drop(first);
  heap->drop(second);
  EXPECT_EQ(take(2 * half, a), first);
  EXPECT_EQ(streams->waits, (Waits{{a, b}}));
}

TEST_F(StreamOrder, ACollectiveOnAnotherStreamHoldsBackEvenTheOwnStream) {
  auto* region = static_cast<std::byte*>(take(2 * half, a));
  heap->mark_used(region + 100, b, streams->inspect(b), streams->record(b));
  heap->drop(region);
  EXPECT_EQ(streams->waits, Waits()) << "a drop holds up nobody";
  EXPECT_EQ(take(half, a), region);
  EXPECT_EQ(std::ranges::count(streams->waits, std::pair(a, b)), 1);
}

TEST_F(StreamOrder, ACaptureTakesOnlyIdleSpaceAndKeepsItUntilItsGraphIsGone) {
  heap->drop(take(2 * half, a));
  streams->capturing = a;
  EXPECT_EQ(take(half, a), nullptr);
  streams->synchronize(a);
  heap->drop(take(2 * half, a));
  streams->capturing.reset();
  EXPECT_EQ(take(1, a), nullptr);
  streams->graph.clear();
  EXPECT_NE(take(2 * half, b), nullptr);
  EXPECT_EQ(streams->waits, Waits());
}

TEST_F(StreamOrder, ADropDuringACaptureStillWaitsForTheEagerWorkBeforeIt) {
  void* region = take(2 * half, a);
  streams->capturing = a;
  heap->drop(region);
  streams->capturing.reset();
  streams->graph.clear();
  EXPECT_EQ(take(half, b), nullptr);
  EXPECT_EQ(take(half, a), region);
  EXPECT_NE(take(half, b), nullptr);
  EXPECT_EQ(streams->waits, (Waits{{b, a}}));
}

TEST_F(StreamOrder, TheSegmentsStayMappedUntilQueuedWorkIsDone) {
  heap->drop(take(half, a));
  heap.reset();
  ASSERT_EQ(streams->kept.size(), 1U);
  EXPECT_EQ(streams->kept[0].first, std::vector<EventPointer>{streams->points.back()});
  EXPECT_FALSE(weak_segment.expired());
  streams->kept.clear();
  EXPECT_TRUE(weak_segment.expired());
}

}  // namespace
}  // namespace ub::test
