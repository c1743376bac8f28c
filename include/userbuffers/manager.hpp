#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <userbuffers/bootstrap.hpp>
#include <userbuffers/error.hpp>
#include <userbuffers/export.hpp>
#include <userbuffers/options.hpp>
#include <userbuffers/region.hpp>
#include <userbuffers/registration.hpp>
#include <userbuffers/shared_region.hpp>
#include <userbuffers/types.hpp>

namespace ub {

/// What `allocate` does when the heap has no room.
enum class WhenFull {
  fail = 0,      ///< Throw ErrorCode::out_of_memory.
  empty = 1,     ///< Give an empty region.
  ordinary = 2,  ///< Give memory from outside the heap, which large collectives stage.
};

struct AllocateOptions {
  std::size_t alignment = 0;  ///< 0 or a power of two. Regions are aligned to 256 at the least.
  WhenFull when_full = WhenFull::fail;
};

/// What `suspend` does with the data in the heap's regions.
enum class Contents {
  keep = 0,     ///< It waits in host memory.
  discard = 1,  ///< After `resume`, the regions hold anything.
};

/// One rank's figures. Sizes are in bytes.
struct Usage {
  std::size_t capacity = 0;    ///< Of the heap.
  std::size_t in_use = 0;      ///< By the heap's live regions, each rounded up to 256.
  std::size_t peak = 0;        ///< The most that `in_use` has been.
  std::size_t graph_held = 0;  ///< Of the heap: in no live region, but kept for graphs.
  std::size_t overhead = 0;    ///< Held beside the heap: scratch, tables and page rounding.
  /// Two-shot calls in which peers could not reach a buffer of this rank, so that its data went
  /// through scratch. A captured call counts once.
  std::uint64_t staged_calls = 0;
};

/// One rank's heap, which every other rank of its node has mapped.
///
/// Every rank must make the calls marked *collective*, in the same order. If one rank fails in
/// them, all get its error and nothing leaks. All other calls, the destructor included, are local
/// and thread-safe, and never wait on a peer.
///
/// A forked child is no rank. There every call on an inherited manager, or on anything made from
/// it, throws `invalid_state`, and destructors do nothing.
class USERBUFFERS_API UserBuffersManager {
 public:
  /// Makes the process-wide manager. Collective. Throws if there is one already.
  static UserBuffersManager& initialize(const Bootstrap& bootstrap,
                                        const ManagerOptions& options = {});
  /// The process-wide manager. Throws if there is none.
  [[nodiscard]] static UserBuffersManager& get_instance();
  [[nodiscard]] static bool is_initialized() noexcept;
  /// Ends the process-wide manager, if any. Its regions and communicators stay usable.
  static void finalize() noexcept;

  /// Collective.
  explicit UserBuffersManager(const Bootstrap& bootstrap, const ManagerOptions& options = {});

  /// Makes all ranks of a group in this process, from one thread. Their device, unless the options
  /// or the environment name one, is local-rank. Those that share a GPU need a stream each.
  [[nodiscard]] static std::vector<UserBuffersManager> create_all(
      int world_size, const ManagerOptions& options = {});
  /// The same, with options for each rank.
  [[nodiscard]] static std::vector<UserBuffersManager> create_all(
      std::span<const ManagerOptions> options);

  /// A *newcomer*, which is to take the place of the lost rank that gave `blueprint`. Local.
  ///
  /// It is *alone* until it calls `recover` with the survivors. Meanwhile it reserves, registers
  /// and makes communicators as that rank did, but by itself. Its calls wait for no peer, and their
  /// outputs mean nothing. The graphs that it captures are right once it has joined.
  [[nodiscard]] static UserBuffersManager newcomer(std::span<const std::byte> blueprint,
                                                   const ManagerOptions& options = {});

  UserBuffersManager(UserBuffersManager&& other) noexcept;
  UserBuffersManager& operator=(UserBuffersManager&& other) noexcept;
  UserBuffersManager(const UserBuffersManager&) = delete;
  UserBuffersManager& operator=(const UserBuffersManager&) = delete;
  ~UserBuffersManager();

  /// Adds a segment to the heap and commits it. Collective; `bytes` may differ by rank.
  void reserve(std::size_t bytes);
  /// `reserve` for all ranks of a group, from one thread.
  static void reserve_all(std::span<UserBuffersManager> managers, std::size_t bytes);

  /// Uninitialised memory for work on `stream`. Zero bytes give an empty region. Memory that a
  /// capture allocated or reduced stays the graph's until the graph is gone. What it allocated and
  /// dropped is reused within it, and within its GraphPool. After a collective has failed, this
  /// throws: a late peer could still write to the heap.
  [[nodiscard]] Region allocate(std::size_t bytes, Stream stream = {},
                                const AllocateOptions& options = {});

  /// Drops what Region::release gave. Null does nothing, and any pointer but those is an error.
  void free(void* address);
  /// The same, in the order of `stream`, as Region::reset has it.
  void free(void* address, Stream stream);

  /// Region::mark_used, for the live region that holds `pointer`. Throws if there is none.
  void mark_used(const void* pointer, Stream stream);

  /// The live region of the heap that holds `pointer`, which may be any of its bytes.
  [[nodiscard]] std::optional<Descriptor> find(const void* pointer) const;

  /// Gives every rank's `pointer`, which is any byte of a live region of its heap, for the user's
  /// own kernels. Collective. The regions are not reused until `unshare`, even if they are dropped.
  /// It is refused in a job of several nodes.
  [[nodiscard]] SharedRegion share(const void* pointer);
  /// Waits for `stream`, behind which all of this rank's work on the peers' memory must be, and
  /// then for every rank to have done so. Collective.
  void unshare(const SharedRegion& shared, Stream stream = {});
  /// The same for all ranks of a group, from one thread. Each span has an entry for each rank.
  [[nodiscard]] static std::vector<SharedRegion> share_all(std::span<UserBuffersManager> managers,
                                                           std::span<const void* const> pointers);
  static void unshare_all(std::span<UserBuffersManager> managers,
                          std::span<const SharedRegion> shared, std::span<const Stream> streams);

  /// Lets peers read the caller's own memory in place, where it is the input of a large call.
  /// Collective: each rank gives a range of its own, which may be empty. The whole allocations that
  /// hold the range are registered, such as a segment of PyTorch's allocator. Graphs that have been
  /// captured already take part too.
  ///
  /// Peers can map memory from cudaMalloc, where they are other processes and the job has one node.
  /// Any other memory is accepted and left as it is.
  [[nodiscard]] Registration register_memory(const void* data, std::size_t bytes);
  /// The same for several ranges, in one collective call. Ranks may give different numbers of them,
  /// or none. An allocation that holds several of the ranges counts once.
  [[nodiscard]] Registration register_memory(std::span<const std::span<const std::byte>> ranges);
  /// The same for every allocation that a live graph has as the input of a large call. Collective.
  [[nodiscard]] Registration register_graph_inputs();
  /// The same as `register_memory`, for virtual memory (cuMemCreate) that can be exported as a file
  /// descriptor. Local: a thread of the library in each peer maps the memory, and unmaps it soon
  /// after its last use. End the registration before you unmap the memory or put other memory at
  /// its address. Any other memory is accepted and left as it is.
  [[nodiscard]] Registration register_virtual_memory(const void* data, std::size_t bytes);
  /// The same, and as local, for memory from cudaMalloc. Prefer `register_memory`: when a peer's
  /// thread unmaps this memory, it waits for that peer's GPU and holds up its launches. A kernel
  /// there that waits for a later launch then runs into its time-out.
  [[nodiscard]] Registration register_memory_locally(const void* data, std::size_t bytes);
  /// Takes the place of `reserve` or of a registration, on a rank whose own checks have failed. The
  /// call then throws on every rank, with `code` and `reason`, and the manager stays usable.
  /// Collective.
  [[noreturn]] void refuse_setup(ErrorCode code, const std::string& reason);

  /// Waits for this process's work on the device, and then gives back the heap, the scratch and all
  /// mappings of peers. Regions, communicators, registrations and graphs stay valid, at the same
  /// addresses. Collective, but a manager that is asleep returns at once.
  ///
  /// Until `resume`, nothing may touch a region, and calls are refused with `invalid_state`. A
  /// graph that touches no region can be replayed. It poisons its outputs, and `check` then throws.
  /// No other thread may replay a graph or use a region during `suspend`, `resume` or `recover`.
  void suspend(Contents contents = Contents::keep);
  /// Collective, but a manager that is awake returns at once. If it fails, all ranks stay asleep
  /// and can try again.
  void resume();
  /// These two for all ranks of a group, from one thread.
  static void suspend_all(std::span<UserBuffersManager> managers,
                          Contents contents = Contents::keep);
  static void resume_all(std::span<UserBuffersManager> managers);
  /// Whether the heap has no memory, as after `suspend`. Local.
  [[nodiscard]] bool is_asleep() const;

  /// Forms the group again, and clears its failure. Collective over the survivors, and a newcomer
  /// for each lost rank. All keep their ranks, regions, communicators and graphs. `bootstrap`
  /// replaces the manager's. `timeout` limits the wait for the others to come, and is the manager's
  /// own by default. If the recovery fails, it can be tried again. A rank that could not
  /// get new memory for its heap is asleep until then.
  ///
  /// It ends open requests, and the routings of earlier dispatches. Where a rank is replaced, it
  /// unshares all shared regions.
  void recover(const Bootstrap& bootstrap, std::optional<std::chrono::milliseconds> timeout = {});
  /// What a newcomer needs to replace this rank, with the communicators that it has now. Local. It
  /// holds no secret, and is only for this job.
  [[nodiscard]] std::vector<std::byte> blueprint() const;

  [[nodiscard]] Usage usage() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int world_size() const;
  /// `cuda` or `host`.
  [[nodiscard]] Backend backend() const;
  /// The CUDA ordinal of this rank's GPU, or -1 on the host backend.
  [[nodiscard]] int device() const;
  /// What was chosen and why, a line for each choice. For people: the wording may change.
  [[nodiscard]] std::string describe() const;

 private:
  friend struct detail::Access;

  explicit UserBuffersManager(std::shared_ptr<detail::ManagerCore> core) noexcept;

  std::shared_ptr<detail::ManagerCore> core_;
};

}  // namespace ub
