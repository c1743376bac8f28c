#pragma once

// The reads that need no cuFile. Other threads only read the file, and the caller's does the rest.

#include <vector>

#include "io/file.hpp"

namespace ub::detail {

/// Bytes of a file that all exist, and where they go.
struct Transfer {
  const File& file;
  std::uint64_t offset;
  std::span<std::byte> to;
  /// Takes the bytes that are done, after each step.
  std::function<void(std::size_t)> on_progress;
};

void read_to_host(const IoSystem& system, const Transfer& transfer);

/// A ring of pinned buffers on the way to one GPU. It has two more than there are threads, and
/// takes each when it is first needed.
class Staging {
 public:
  Staging(const IoSystem& system, Driver gpu);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const Driver& gpu() const { return gpu_; }

  /// It returns when the last copy is queued. `on_copy` gets the event after each.
  void read(const Transfer& transfer, Stream stream, StreamState state,
            const std::function<void(const EventPointer&)>& on_copy);

 private:
  struct Slot {
    MemoryPointer memory;
    EventPointer copied;
  };

  /// Waits until the slot's last copy has ended.
  static void await(Slot& slot);

  const IoSystem& system_;
  Driver gpu_;
  std::vector<Slot> slots_;
  std::size_t next_ = 0;
};

}  // namespace ub::detail
