#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/driver.hpp"
#include "memory/free_space.hpp"

namespace ub::detail {

/// Free space that knows which queued work may still touch it. Not thread-safe.
class OrderedSpace {
 public:
  using Extent = FreeSpace::Extent;

  /// The end of a stream's work on an extent.
  struct Mark {
    std::uint64_t stream = 0;
    EventPointer event;
  };

  explicit OrderedSpace(std::shared_ptr<StreamDriver> streams) : streams_(std::move(streams)) {}

  /// Adds an extent that is idle once all `marks` are done.
  void add(const Extent& extent, const std::vector<Mark>& marks);

  /// Space that work on `stream` may use from now on. Idle space and the stream's own come first.
  /// Failing those, an eager stream is made to wait for other streams' work. A capture gets only
  /// idle space, since it may be replayed on any stream.
  std::optional<Extent> take(std::size_t size, std::size_t alignment, Stream stream,
                             StreamState state);

  /// Whether anything is not yet known to be idle.
  [[nodiscard]] bool has_pending() const { return !pending_.empty(); }
  [[nodiscard]] std::vector<EventPointer> pending_events() const;
  [[nodiscard]] const FreeSpace& extents() const { return extents_; }

 private:
  using Owner = FreeSpace::Owner;

  static Owner owner_for_stream(std::uint64_t id) { return id * 2 + 1; }
  /// Gives to anyone the space whose work is done.
  void collect();

  std::shared_ptr<StreamDriver> streams_;
  FreeSpace extents_;
  /// An odd owner is a stream. An even one is a single extent that several streams have used.
  std::map<Owner, std::vector<Mark>> pending_;
  Owner last_single_ = FreeSpace::anyone;
  std::size_t collect_at_ = 0;
};

}  // namespace ub::detail
