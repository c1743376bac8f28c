#pragma once

// What differs between CUDA and the host. Unless it says so, nothing here waits for a whole device:
// a peer's kernel on it may be waiting for this rank.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <userbuffers/types.hpp>

#include "base/fail.hpp"
#include "base/file_descriptor.hpp"
#include "device/self_test.hpp"
#include "device/word_access.hpp"

namespace ub::detail {

/// Memory that is mapped here until the object dies. Its owner first lets queued work finish.
class Memory {
 public:
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  [[nodiscard]] std::byte* data() const noexcept { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_.size(); }

 protected:
  Memory() = default;
  void set_bytes(void* data, std::size_t size) { bytes_ = {static_cast<std::byte*>(data), size}; }

 private:
  std::span<std::byte> bytes_;
};

using MemoryPointer = std::shared_ptr<Memory>;

class MemoryDriver {
 public:
  virtual ~MemoryDriver() = default;

  /// At least `bytes`, committed, that other ranks can map.
  virtual MemoryPointer create_shared(std::size_t bytes) = 0;
  virtual FileDescriptor export_shared(const Memory& memory) = 0;
  /// Maps what another process exported.
  virtual MemoryPointer import_shared(const FileDescriptor& descriptor, std::size_t bytes) = 0;
  /// Makes memory of another rank of this process usable, at the same address.
  virtual void adopt_shared(Memory& memory) = 0;

  /// Memory of this rank alone.
  virtual MemoryPointer create_private(std::size_t bytes) = 0;
  /// The same for the small tables of kernels, which stay while a manager sleeps. On CUDA they
  /// share a page, where `create_private` would keep 32 MiB of the driver's pool.
  virtual MemoryPointer create_table(std::size_t bytes) { return create_private(bytes); }
  /// Up to `mailbox_bytes` of zeroed host memory, which running kernels can read and write.
  virtual MemoryPointer create_mailbox() = 0;
  static constexpr std::size_t mailbox_bytes = 2048;
  /// The same for any size, and not zeroed. Dropping it makes no CUDA call.
  virtual MemoryPointer create_pinned(std::size_t bytes) = 0;
  /// Lets kernels reach host memory that the caller has mapped, for as long as the result is held.
  /// Dropping the result makes no CUDA call.
  virtual MemoryPointer pin(const MemoryPointer& memory) = 0;

  /// Runs another library's calls with this rank's GPU as the current one.
  virtual void on_device(const std::function<void()>& work) = 0;

  /// These return when they are done, and are ordered with no stream of the user's.
  virtual void write(void* destination, std::span<const std::byte> source) = 0;
  virtual void fill(void* destination, std::uint32_t pattern, std::size_t bytes) = 0;
  /// Up to `max_node_ranks` stores or loads, made the way that collectives make them.
  virtual void store_words(std::span<const WordAccess> words) = 0;
  virtual void load_words(std::span<WordAccess> words) = 0;
  /// Returns when its kernel has ended.
  virtual SelfTest::Outcome run_self_test(const SelfTest& test) = 0;

  /// Throws, naming `argument`, where a kernel on `stream` is known to be unable to reach this
  /// range.
  virtual void check_reachable(const void* pointer, std::size_t bytes, Stream stream,
                               std::string_view argument) = 0;
};

/// What an access to addresses without memory behind them does.
enum class Vacancy {
  is_unmapped,  ///< It faults.
  /// It reaches a *stub*, which takes next to no memory. All such ranges of a driver may share one.
  is_stubbed,
};

/// Changes the memory behind what `create_shared`, `import_shared` and `reserve` gave, and keeps
/// its addresses. No kernel may be using it. What was there before stays with whoever else maps it.
class BackingDriver {
 public:
  virtual ~BackingDriver() = default;

  /// Stubbed addresses, as many as `create_shared` takes for `bytes`.
  virtual MemoryPointer reserve(std::size_t bytes) = 0;
  virtual void vacate(Memory& memory, Vacancy vacancy) = 0;
  /// New memory, that other ranks can map. Where that cannot be had, nothing changes.
  virtual void commit(Memory& memory) = 0;
  /// What another process exported.
  virtual void import_into(Memory& memory, const FileDescriptor& descriptor) = 0;
  /// For host memory that `pin` gave, whose backing the host's driver changes in `change`. It may
  /// wait for the device.
  virtual void while_unpinned(const Memory& memory, const std::function<void()>& change) = 0;

  /// Either side may be host memory. It returns when it is done.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// Waits for all of this process's work on the device.
  virtual void await_device() = 0;
};

/// One that the caller made.
struct Allocation {
  std::byte* start;
  std::size_t size;
  std::uint64_t id;  ///< No other allocation of this process ever has it.

  [[nodiscard]] std::size_t offset_of(const void* pointer) const {
    return static_cast<const std::byte*>(pointer) - start;
  }
};

/// Lets other processes map memory that the caller allocated.
class IpcDriver {
 public:
  using Handle = std::array<std::byte, 64>;

  virtual ~IpcDriver() = default;

  /// The allocation that holds `pointer` now, if it is of a kind that can be exported.
  virtual std::optional<Allocation> find_exportable(const void* pointer) = 0;
  virtual Handle export_allocation(const Allocation& allocation) = 0;
  /// Throws for a handle of this process. Dropping the result waits for the device.
  virtual MemoryPointer import_allocation(const Handle& handle, std::size_t bytes) = 0;

  /// The same three for virtual memory, where an allocation is one mapping. Any process may import
  /// it, and nothing waits for the device.
  virtual std::optional<Allocation> find_virtual(const void* pointer) = 0;
  virtual FileDescriptor export_virtual(const Allocation& allocation) = 0;
  virtual MemoryPointer import_virtual(const FileDescriptor& descriptor, std::size_t bytes) = 0;
};

/// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  [[nodiscard]] virtual bool done() const = 0;

  /// Of two events on one stream: this one follows all that was queued before `other` was made.
  /// That holds between threads too, since an event draws its ticket before it is recorded.
  [[nodiscard]] bool covers(const Event& other) const { return ticket_ >= other.ticket_; }

 private:
  static inline std::atomic<std::uint64_t> tickets = 0;
  std::uint64_t ticket_ = ++tickets;
};

using EventPointer = std::shared_ptr<Event>;

/// cudaStreamPerThread, which names another stream on each thread.
inline bool is_per_thread(Stream stream) {
  return reinterpret_cast<std::uintptr_t>(stream.handle()) == 2;
}

struct StreamState {
  enum class Mode {
    eager,
    capturing,
    failed_capture,
    unusable,  ///< For another of the reasons that `usable_state` gives.
  };
  Mode mode = Mode::eager;
  std::uint64_t id = 0;  ///< Of the stream or of the capture. Unique in the process.

  friend bool operator==(const StreamState&, const StreamState&) = default;
};

/// Runs eager work, and a part of each replay of any number of graphs, one at a time and in the
/// order of their launches. It has to outlive the graphs. Not thread-safe.
class ReplayOrder {
 public:
  /// A graph's part.
  class Turn {
   public:
    virtual ~Turn() = default;
    /// The part now ends with what `stream` has captured, which must follow its earlier end.
    virtual void extend(Stream stream) = 0;
  };

  virtual ~ReplayOrder() = default;
  virtual void before_eager(Stream stream) = 0;
  virtual void after_eager(Stream stream) = 0;
  /// The part begins with what `stream` captures next.
  virtual std::unique_ptr<Turn> begin_turn(Stream stream) = 0;
};

class StreamDriver {
 public:
  virtual ~StreamDriver() = default;

  [[nodiscard]] virtual StreamState inspect(Stream stream) noexcept = 0;
  /// Null where work is done by the time that it has been queued, as on the host. Throws if
  /// the stream was eager by `state`, and another thread has begun to capture it since.
  virtual EventPointer record(Stream stream, StreamState state) = 0;
  /// Holds up the stream's later work, not the caller.
  virtual void wait(Stream stream, const Event& event) = 0;
  virtual void synchronize(Stream stream) = 0;
  /// The multiprocessors of the green context that an eager stream belongs to, if it does. The
  /// default stream stands for the calling thread's current context.
  [[nodiscard]] virtual std::optional<int> green_multiprocessors(Stream /*stream*/) { return {}; }
  /// Its replays also follow `earlier`, which may be null. Null where there are no graphs.
  virtual std::unique_ptr<ReplayOrder> order_replays(const EventPointer& /*earlier*/) { return {}; }

  /// Drops `owner` once `events` are done, perhaps on another thread.
  virtual void keep_until(std::vector<EventPointer> events, std::shared_ptr<void> owner) = 0;
  /// Drops `owner` on another thread, once the graph that `stream` is capturing, its executables
  /// and their launches are gone. It is another thread also where this throws.
  virtual void keep_for_graph(Stream stream, std::shared_ptr<void> owner) = 0;
};

/// The state of a stream that is about to be given work.
inline StreamState usable_state(StreamDriver& streams, Stream stream) {
  const StreamState state = streams.inspect(stream);
  if (state.mode == StreamState::Mode::failed_capture ||
      state.mode == StreamState::Mode::unusable) {
    fail(ErrorCode::invalid_argument,
         "the stream can take no work: it is another GPU's, its capture has failed, it is the "
         "default stream while another is being captured or while a green or self-made context is "
         "current, or CUDA has failed or ended");
  }
  return state;
}

/// Ordinary memory, and copies, in a stream's order. All of these only enqueue.
class QueueDriver {
 public:
  virtual ~QueueDriver() = default;

  /// Aligned to 256 bytes.
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  virtual void free(void* data, Stream stream) = 0;
  virtual void fill(void* data, int value, std::size_t bytes, Stream stream) = 0;
  /// Either side may be host memory.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
};

/// Waits for a stream of the user's.
inline void wait_for(StreamDriver& streams, Stream stream) {
  if (usable_state(streams, stream).mode == StreamState::Mode::capturing) {
    fail(ErrorCode::invalid_argument, "a stream that is being captured cannot be waited for");
  }
  streams.synchronize(stream);
}

struct Driver {
  std::shared_ptr<MemoryDriver> memory;
  std::shared_ptr<StreamDriver> streams;
  std::shared_ptr<QueueDriver> queue;
  int device = -1;  ///< The CUDA ordinal, or -1 for the host.
  /// Null on the host, where a process cannot share memory that it did not allocate as shared.
  std::shared_ptr<IpcDriver> ipc{};
  int numa_node = -1;  ///< The one nearest to the GPU, if that is known.
  std::shared_ptr<BackingDriver> backing{};
};

Driver host_driver();
/// Throws where the GPU is unusable, or the build has no CUDA.
Driver cuda_driver(int ordinal);

}  // namespace ub::detail
