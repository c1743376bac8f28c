#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include <userbuffers/manager.hpp>

#include "device/driver.hpp"
#include "memory/ordered_space.hpp"

namespace ub::detail {

/// A place in a rank's heap.
struct Location {
  int segment = 0;
  std::size_t offset = 0;
};

/// One rank's regions: who holds each, and when its memory may be used again. Thread-safe, and
/// never waits on a peer. Regions and graphs share its ownership with the manager.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  static constexpr std::size_t granule = 256;

  explicit Heap(Driver driver);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap();

  /// Segments are numbered in the order that they are added. `capacity` is whole granules.
  void add_segment(MemoryPointer memory, std::size_t capacity);

  /// Empty for zero bytes, and for a full heap where `options` prefer that.
  Descriptor allocate(std::size_t bytes, Stream stream, const AllocateOptions& options);
  void drop(void* address) noexcept;

  /// After `release`, a region is dropped by `free`, which throws for any other address.
  void release(void* address) noexcept;
  void free(void* address);

  [[nodiscard]] std::optional<Descriptor> find(const void* pointer) const;

  /// Where a collective's buffer lies, or nothing if it is outside the heap. Throws, naming
  /// `argument`, if it touches the heap and is not within one live region.
  [[nodiscard]] std::optional<Location> locate(const void* pointer, std::size_t bytes,
                                               std::string_view argument) const;

  /// Notes that work just queued on `stream`, and ending at `event`, uses the region that holds
  /// `pointer`, if there is one.
  void mark_used(const void* pointer, Stream stream, StreamState state, const EventPointer& event);

  /// `overhead` and `staged_calls` are not the heap's to know.
  [[nodiscard]] Usage usage() const;

 private:
  using Mark = OrderedSpace::Mark;
  class GraphHold;

  struct Segment {
    MemoryPointer memory;
    std::size_t capacity = 0;
  };

  struct Allocation {
    enum class Status { owned, released, dropped };
    Descriptor descriptor;
    Stream stream;
    StreamState origin;
    Status status = Status::owned;
    int holds = 0;            ///< Graphs, and an undone mark, that keep it from being reused.
    std::vector<Mark> marks;  ///< The last work on it, of each stream.
    MemoryPointer ordinary;   ///< Where it is from outside the heap.
  };

  using Allocations = std::map<std::uintptr_t, Allocation>;

  std::optional<OrderedSpace::Extent> take_space(std::unique_lock<std::mutex>& lock,
                                                 std::size_t size, std::size_t alignment,
                                                 Stream stream, StreamState state);
  [[noreturn]] void fail_full(std::size_t bytes, std::size_t alignment) const;
  /// The live allocation that holds this byte.
  [[nodiscard]] Allocations::const_iterator holder_of(const void* pointer) const;
  void finish_drop(std::unique_lock<std::mutex>& lock, Allocation& allocation);
  void mark_postponed(Stream stream, StreamState state);
  void hold_for_graph(Allocation& allocation, Stream stream, StreamState state);
  void end_hold(Allocation& allocation);

  Driver driver_;
  mutable std::mutex mutex_;
  std::vector<Segment> segments_;
  Allocations allocations_;
  OrderedSpace space_;
  /// The allocations that each capture holds.
  std::map<std::uint64_t, std::set<Allocation*>> graphs_;
  /// Dropped while their stream could take no event. Each waits for the stream's next eager use.
  std::multimap<const void*, Allocation*> postponed_;
  Usage usage_;
};

}  // namespace ub::detail
