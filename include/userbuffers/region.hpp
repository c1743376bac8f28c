#pragma once

#include <cstddef>
#include <memory>

#include <userbuffers/export.hpp>
#include <userbuffers/types.hpp>

namespace ub {

namespace detail {
class Heap;
struct Access;
}  // namespace detail

/// Where a region lies in its rank's heap.
struct Descriptor {
  void* address = nullptr;  ///< The region's first byte.
  int segment = -1;         ///< -1 for an empty region, and for ordinary memory.
  std::size_t offset = 0;   ///< Of the first byte, within the segment.
  std::size_t size = 0;     ///< The bytes that were asked for.

  friend bool operator==(const Descriptor&, const Descriptor&) = default;
};

/// Owns a piece of the heap, and keeps it alive past its manager and into process exit.
///
/// Dropping a region is local, may happen on any thread and in any order, and never waits. Its
/// memory is reused at once on the stream that it was allocated on, and on another stream only
/// after the work queued before the drop. The drop asks CUDA about that stream, as cudaFreeAsync
/// would, so destroy the stream after the region, or name another in `reset`.
class USERBUFFERS_API Region {
 public:
  Region() noexcept = default;
  Region(Region&& other) noexcept;
  Region& operator=(Region&& other) noexcept;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  [[nodiscard]] void* data() const noexcept { return descriptor_.address; }
  [[nodiscard]] std::size_t size() const noexcept { return descriptor_.size; }
  [[nodiscard]] Descriptor descriptor() const noexcept { return descriptor_; }
  explicit operator bool() const noexcept { return data() != nullptr; }

  /// Drops the memory now.
  void reset() noexcept;
  /// The same, but in the order of `stream`, in place of the one that it was allocated on. As with
  /// cudaFreeAsync, work on that other stream must come before this point of `stream`.
  void reset(Stream stream) noexcept;

  /// Says that work on `stream` uses the region too. It is then reused only after all that was
  /// queued there before the drop, and `stream` must outlive it. If `stream` is being captured, the
  /// region stays that graph's. Eager work on a region that a capture allocated needs it too.
  /// Collectives need no such call.
  void mark_used(Stream stream) const;

  /// Gives up ownership. The pointer stays valid until UserBuffersManager::free takes it, or the
  /// manager ends.
  [[nodiscard]] void* release() noexcept;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::Heap> heap_;
  Descriptor descriptor_;
};

/// Region::mark_used, for the region of any of this process's heaps that holds `pointer`. It does
/// nothing for other memory, so a framework may call it for every tensor.
USERBUFFERS_API void mark_used(const void* pointer, Stream stream);

/// Whether `pointer` lies in any of this process's heaps that is asleep, where reading it would
/// fault. While none sleeps this takes no lock, so a framework may call it for every tensor.
USERBUFFERS_API bool is_asleep_at(const void* pointer);

/// Destructors never wait, so a thread of the library gives GPU memory back to CUDA a moment after
/// its owner has ended. This waits for that, for at most a second. Call it before cudaDeviceReset.
USERBUFFERS_API void finish_freeing();

}  // namespace ub
