#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include <userbuffers/manager.hpp>

#include "base/fork.hpp"
#include "device/driver.hpp"
#include "memory/ordered_space.hpp"
#include "memory/pool.hpp"
#include "memory/snapshot.hpp"

namespace ub::detail {

/// A place in a rank's heap.
struct Location {
  int segment = 0;
  std::size_t offset = 0;
};

inline std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

/// Throws unless it is 0 or a power of two that an address can have.
void check_alignment(std::size_t alignment);

/// One rank's regions: who holds each, and when its memory may be used again. Thread-safe, and
/// never waits on a peer. Regions and graphs share its ownership with the manager. In a forked
/// child, it ignores drops and refuses the rest.
///
/// heap.cpp hands regions out and looks them up, and heap_reuse.cpp takes them back.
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

  /// A `stream` takes the place of the one that the region was allocated on.
  void drop(void* address, std::optional<Stream> stream = {}) noexcept;
  /// After `release`, a region is dropped by `free`, which throws for any other address.
  void release(void* address) noexcept;
  void free(void* address, std::optional<Stream> stream = {});

  [[nodiscard]] std::optional<Descriptor> find(const void* pointer) const;

  /// Where a collective's buffer lies, or nothing if it is outside the heap. Throws, naming
  /// `argument`, if it touches the heap and is not within one live region.
  [[nodiscard]] std::optional<Location> locate(const void* pointer, std::size_t bytes,
                                               std::string_view argument) const;

  /// Notes that work on `timeline`, which ends at `event`, uses the region that holds `pointer`,
  /// and gives whether there is one. With no event it does only what can fail: the tie to a graph.
  bool mark_work(const void* pointer, const Timeline& timeline, const EventPointer& event);
  /// From now on, all that is queued on `stream` before the region's drop counts as using it.
  void add_user(const void* pointer, Stream stream);

  /// Keeps the live region that holds `pointer` from reuse, also after its drop, until `unpin`.
  Descriptor pin(const void* pointer);
  void unpin(const Descriptor& region) noexcept;

  /// While its segments have no memory, it hands out no region, and `locate` throws for one.
  void set_asleep(bool is_asleep);
  /// Ordinary memory that it has handed out never sleeps.
  [[nodiscard]] bool is_asleep_at(const void* pointer) const;
  [[nodiscard]] static bool is_any_asleep();
  /// What may hold data that is still wanted, in ascending order. Neighbours are joined.
  [[nodiscard]] std::vector<std::span<std::byte>> ranges_in_use() const;

  [[nodiscard]] std::shared_ptr<Pool> make_pool() const;
  /// The capture on `stream` allocates from `pool`.
  void join_pool(const std::shared_ptr<Pool>& pool, Stream stream);

  /// `overhead` and `staged_calls` are not the heap's to know.
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] int device() const { return driver_.device; }
  [[nodiscard]] const Birth& birth() const { return birth_; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  class GraphHold;

  struct Allocation {
    enum class Status { owned, released, dropped };
    std::map<const void*, Allocation>::iterator self;
    Descriptor descriptor;
    Timeline origin;
    std::vector<Timeline> other_users;
    Status status = Status::owned;
    int holds = 0;               ///< Graphs, pins and postponed marks that keep it from reuse.
    std::vector<Mark> marks;     ///< The last work on it, of each timeline.
    std::shared_ptr<Pool> pool;  ///< Where a capture allocated it.
    MemoryPointer ordinary;      ///< Where it is from outside the heap.

    /// What it takes of the heap.
    [[nodiscard]] std::size_t footprint() const;
  };

  struct Graph {
    std::shared_ptr<Pool> pool;
    std::set<Allocation*> held;  ///< What it uses that is not its pool's.
  };

  using Allocations = std::map<const void*, Allocation>;

  /// A stream's handle and its id. CUDA reuses the handle of a stream that has been destroyed.
  using StreamName = std::pair<const void*, std::uint64_t>;
  static constexpr std::uint64_t any_id = ~std::uint64_t{0};

  [[nodiscard]] ForkHooks::Hooks snapshot_hooks();
  std::optional<OrderedSpace::Extent> take_space(Lock& lock, std::size_t size,
                                                 std::size_t alignment, WhenFull when_full,
                                                 Allocation& allocation);
  [[noreturn]] void fail_full(std::size_t bytes, std::size_t alignment) const;
  [[nodiscard]] std::size_t held_by_graphs() const;
  /// The live allocation that holds this byte, or null.
  [[nodiscard]] const Allocation* holder_of(const void* pointer) const;
  [[nodiscard]] Allocation* holder_of(const void* pointer);
  /// The same, but it throws in place of null.
  Allocation& live_region(const void* pointer, std::string_view purpose);

  Graph& graph_of(const Timeline& timeline);
  void set_pool(const Timeline& timeline, const std::shared_ptr<Pool>& pool);
  void note_work(Allocation& allocation, const Timeline& timeline, EventPointer event);
  void finish_drop(Lock& lock, Allocation& allocation, std::optional<Stream> stream = {});
  void mark_end_of_use(Lock& lock, Allocation& allocation, const Timeline& user, bool is_callers);
  void postpone(Allocation& allocation, const StreamName& stream);
  void mark_postponed(const Timeline& timeline);
  void end_hold(Allocation& allocation);

  Birth birth_;
  Driver driver_;
  mutable std::mutex mutex_;
  std::vector<MemoryPointer> segments_;
  Allocations allocations_;
  OrderedSpace space_;
  std::map<std::uint64_t, Graph> graphs_;  ///< By capture.
  /// Dropped while their stream could take no event. Each waits for the stream's next eager use.
  std::multimap<StreamName, Allocation*> postponed_;
  std::multiset<const Allocation*> pinned_;
  Usage usage_;
  bool is_asleep_ = false;
  std::list<Snapshot> snapshots_;        ///< Of the live regions, during a fork.
  std::optional<ForkHooks> fork_hooks_;  ///< On the host.
};

}  // namespace ub::detail
