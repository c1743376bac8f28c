#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <userbuffers/error.hpp>
#include <userbuffers/experts.hpp>
#include <userbuffers/export.hpp>
#include <userbuffers/manager.hpp>
#include <userbuffers/options.hpp>
#include <userbuffers/point_to_point.hpp>
#include <userbuffers/rms_norm.hpp>
#include <userbuffers/types.hpp>

namespace ub {

namespace detail {
class CommunicatorCore;
}

/// A member that is left out comes from the manager.
struct CommunicatorOptions {
  std::optional<std::chrono::milliseconds> timeout{};
  std::optional<Algorithm> algorithm{};
  std::optional<int> max_blocks{};
  /// Called once for each failure, soon after it and on a thread of its own. For programs that
  /// only replay graphs. The communicator's destructor waits for a callback that is running, and
  /// none starts after that.
  std::function<void(const Error&)> on_error{};
  /// On the host backend, a call that waits for a peer runs this on the calling thread, about every
  /// 20 ms. If it throws, the communicator is aborted and the call throws that exception. For
  /// programs that handle signals between their own steps. A collective inside it is refused.
  std::function<void()> while_waiting{};
  /// On CUDA, a kernel that fails tells every rank and then traps. That ends the process's use of
  /// the GPU, so no later kernel or copy passes on a failed call's output. For programs that cannot
  /// call `check` before they use a result, and that exit after a failure anyway. Exit from
  /// `on_error`: a thread that is inside CUDA at the trap may never return.
  bool trap_on_failure = false;
  /// A rank that has spent this long waiting logs a warning that names the awaited rank, and waits
  /// on. For programs with a long time-out. If it is left out, no wait is logged.
  std::optional<std::chrono::milliseconds> warn_after{};
  /// A small send of this rank ends as soon as it lies in the receiver's scratch memory, as under
  /// NCCL. If its receive then disagrees, this rank learns of that only in a later call.
  bool buffer_sends = false;
};

/// What may still run on a communicator.
struct Backlog {
  bool has_calls = false;   ///< An eager call is queued or running.
  bool has_graphs = false;  ///< A graph that holds a call is alive.
};

/// For `Communicator::supports`. The values are fixed.
enum class Collective {
  all_reduce = 0,
  reduce_scatter = 1,
  all_gather = 2,
  broadcast = 3,
  barrier = 4,
  reduce = 5,
  gather = 6,
  scatter = 7,
  all_to_all = 8,
};

/// Whether a call is possible.
struct Support {
  std::string why_not{};  ///< Empty if it is.

  explicit operator bool() const noexcept { return why_not.empty(); }
};

struct RowRange {
  std::size_t first = 0;
  std::size_t count = 0;
};

/// Runs collectives over a manager's ranks or a sub-group of them, and may outlive the manager.
/// Its methods number the ranks within the group, and *collective* means all ranks of the group.
///
/// On CUDA a collective only enqueues, and can be captured. On the host it returns when the work is
/// done, and throws if that failed. Buffers may have any alignment. One in the heap is used in
/// place and any other is staged; ranks may differ in this.
///
/// A call with a bad argument is refused: it throws before anything is launched. Ranks that were
/// all refused carry on. If only some were, their next call fails on every rank with a `mismatch`
/// that names the refusal, so it never pairs up with the call that they skipped.
///
/// Calls on one communicator run one at a time. The library orders eager calls, and those within
/// one capture, whatever their streams. The caller orders graph replays, alike on all ranks, or
/// asks for `order_replays`. Calls that overlap fail the communicator. Two communicators run side
/// by side.
///
/// After a mismatch, time-out, lost peer or abort, kernels return, and every later call, `check`
/// and `synchronize` throws. Output that they could not finish is NaN, the least value of a signed
/// integer type, 0x7f in `f4_e2m1`, or else all ones. The manager's other communicators fail too.
/// To go on, the survivors recover their manager, or make a new one.
class USERBUFFERS_API Communicator {
 public:
  /// Collective.
  explicit Communicator(UserBuffersManager& manager, const CommunicatorOptions& options = {});

  /// A sub-group: its rank `i` is the manager's rank `ranks[i]`. Only those ranks call this, all
  /// with the same list. Ranks that are together in several groups make them in the same order.
  ///
  /// Sub-groups use the manager's heap. They may overlap, and run side by side.
  [[nodiscard]] static Communicator of_ranks(UserBuffersManager& manager,
                                             const std::vector<int>& ranks,
                                             const CommunicatorOptions& options = {});

  /// Makes a sub-group of the ranks that pass the same `color`, ordered by `key` and then by their
  /// rank here. A rank whose color is negative gets none. Collective, and the manager must be
  /// alive.
  [[nodiscard]] std::optional<Communicator> split(int color, int key = 0,
                                                  const CommunicatorOptions& options = {}) const;

  /// Makes a communicator for every rank of a group, from one thread.
  [[nodiscard]] static std::vector<Communicator> create_all(
      std::span<UserBuffersManager> managers, const CommunicatorOptions& options = {});

  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Local, and never waits on a peer or a stream. Calls that are queued or captured still run.
  /// After those, a peer that waits for another call of this rank gets `peer_lost`.
  ~Communicator();

  /// Reduces `count` elements over all ranks, into every rank's `output`. Collective.
  ///
  /// The buffers are the same or disjoint. Floating-point sums accumulate in fp32 (f64 in f64) in
  /// rank order within each node, then in the order of the nodes, and round once.
  void all_reduce(const void* input, void* output, std::size_t count, DataType type,
                  Stream stream = {}, const CallOptions& options = {});

  /// An all-reduce and what follows it in a transformer, in one call. Collective.
  ///
  /// On one backend, a row's outputs have the same bits on every rank, under every algorithm and
  /// block budget, and at every position in every batch.
  void all_reduce_rms_norm(const RmsNormArguments& arguments, Stream stream = {},
                           const CallOptions& options = {});

  /// The rows of a sharded residual that a rank holds. They follow each other in rank order, and
  /// the first `rows % world_size` ranks have one more than the others. Local.
  [[nodiscard]] RowRange owned_rows(std::size_t rows, int rank) const;
  [[nodiscard]] RowRange owned_rows(std::size_t rows) const { return owned_rows(rows, rank()); }

  /// Gathers every rank's `owned_rows` into a matrix of `rows` by `hidden`. Collective.
  /// `input` is this rank's part of `output`, or disjoint from it.
  void all_gather_rows(const void* input, void* output, std::size_t rows, std::size_t hidden,
                       DataType type, Stream stream = {}, const CallOptions& options = {});

  /// Reduces `world_size` parts of `count` elements as `all_reduce` does, and gives each rank its
  /// own. Collective. `output` is this rank's part of `input`, or disjoint from it.
  void reduce_scatter(const void* input, void* output, std::size_t count, DataType type,
                      Stream stream = {}, const CallOptions& options = {});

  /// Gathers `count` elements of any type from each rank, in rank order. Collective.
  /// `input` is this rank's part of `output`, or disjoint from it.
  void all_gather(const void* input, void* output, std::size_t count, DataType type,
                  Stream stream = {}, const CallOptions& options = {});

  /// Copies `count` elements of any type from the root's `input` to every rank's `output`.
  /// Collective. The root's buffers are the same or disjoint. Other ranks' `input` is ignored.
  void broadcast(const void* input, void* output, std::size_t count, DataType type, int root,
                 Stream stream = {}, const CallOptions& options = {});

  /// Reduces `count` elements as `all_reduce` does, into the root's `output` alone. Collective.
  /// The root's buffers are the same or disjoint. Other ranks' `output` is ignored.
  void reduce(const void* input, void* output, std::size_t count, DataType type, int root,
              Stream stream = {}, const CallOptions& options = {});

  /// Gathers `count` elements of any type from each rank, in rank order, into the root's `output`.
  /// Collective. The root's `input` is its part of `output`, or disjoint from it. Other ranks'
  /// `output` is ignored.
  void gather(const void* input, void* output, std::size_t count, DataType type, int root,
              Stream stream = {}, const CallOptions& options = {});

  /// Gives each rank its own part, of `count` elements of any type, of the root's `input`.
  /// Collective. The root's `output` is its part of `input`, or disjoint from it. Other ranks'
  /// `input` is ignored.
  void scatter(const void* input, void* output, std::size_t count, DataType type, int root,
               Stream stream = {}, const CallOptions& options = {});

  /// `all_gather` of parts that may differ in size, or be empty. `counts` has each rank's, and is
  /// alike on all ranks. Collective. `input` is this rank's part of `output`, or disjoint from it.
  void all_gather_v(const void* input, void* output, std::span<const std::size_t> counts,
                    DataType type, Stream stream = {}, const CallOptions& options = {});

  /// `reduce_scatter` of parts that may differ in size, or be empty. `counts` has each rank's, and
  /// is alike on all ranks. Collective. `output` is this rank's part of `input`, or disjoint from
  /// it.
  void reduce_scatter_v(const void* input, void* output, std::span<const std::size_t> counts,
                        DataType type, Stream stream = {}, const CallOptions& options = {});

  /// Sends part `i` of `input` to rank `i`, and receives part `i` of `output` from it. Each part
  /// has `count` elements of any type. Collective. The buffers are disjoint.
  void all_to_all(const void* input, void* output, std::size_t count, DataType type,
                  Stream stream = {}, const CallOptions& options = {});

  /// The same with a count for each rank, which may be 0. The parts follow each other with no gaps.
  /// A count that differs between its sender and its receiver is a `mismatch`. Collective.
  void all_to_all_v(const void* input, std::span<const std::size_t> send_counts, void* output,
                    std::span<const std::size_t> recv_counts, DataType type, Stream stream = {},
                    const CallOptions& options = {});

  /// Sends each token to every rank that has one of its experts. Collective. The routing is read on
  /// the device, so a captured call replays with new ids. Any number of dispatches may be open.
  void dispatch(const DispatchArguments& arguments, Stream stream = {},
                const CallOptions& options = {});

  /// Brings the experts' rows back to their tokens, and adds them. Collective. A token's result has
  /// the same bits in every batch.
  void combine(const CombineArguments& arguments, Stream stream = {},
               const CallOptions& options = {});

  /// The size of `DispatchArguments::routing`. Local.
  [[nodiscard]] std::size_t routing_bytes(const ExpertLayout& layout) const;

  /// One message, of any type. Only this rank and `peer` take part. Messages between two ranks are
  /// matched in order, and a send ends only once its receive has taken it, whatever its size.
  void send(const void* data, std::size_t count, DataType type, int peer, Stream stream = {},
            const CallOptions& options = {});
  void recv(void* data, std::size_t count, DataType type, int peer, Stream stream = {},
            const CallOptions& options = {});

  /// A batch of sends and receives. Each peer and direction advances on its own, so no order or
  /// size of them can deadlock. A rank may send to itself.
  void send_recv(std::span<const Send> sends, std::span<const Recv> recvs, Stream stream = {});

  /// These open a send or receive, and wait for nothing. It may use its buffer after what `stream`
  /// holds now. Open requests advance during every `wait`, `poll`, `send`, `recv` and `send_recv`,
  /// and only then. A request that is opened in a capture must be waited for in that capture.
  [[nodiscard]] Request isend(const Send& send, Stream stream = {});
  [[nodiscard]] Request irecv(const Recv& recv, Stream stream = {});

  /// What follows on `stream` starts once these requests have ended, with all earlier ones of the
  /// same peer and direction. Other open requests advance meanwhile, and their peers hold nothing
  /// up. The call does start after what their streams held when they were opened. Requests that are
  /// not open are skipped. With none at all, `stream` still takes a turn in the order of calls: it
  /// waits for the earlier ones, and later ones wait for what it holds now.
  void wait(std::span<Request> requests, Stream stream = {});
  void wait(Request& request, Stream stream = {}) { wait({&request, 1}, stream); }

  /// The next three are for the host backend, where one thread can serve many messages with them.
  /// They never wait for a peer, so their caller needs a deadline of its own.
  ///
  /// Advances all open requests a little, and closes those of `requests` that have ended. Gives
  /// whether anything moved. A request whose peer has left before its end fails the communicator.
  bool poll(std::span<Request> requests);
  /// The next message from `peer`, once it has begun to arrive. Nothing while a receive from that
  /// rank is open.
  [[nodiscard]] std::optional<Envelope> probe(int peer);
  /// Whether that rank's process or manager has ended. `probe` sees all that it sent before.
  [[nodiscard]] bool has_left(int peer) const;

  /// What follows on `stream` starts after what came before it on every rank's, and sees what that
  /// stored into any rank's shared region. Collective.
  void barrier(Stream stream = {}, const CallOptions& options = {});

  /// Whether a call with these arguments and good buffers is accepted. Local, and the same on
  /// every rank. The second form follows no pointer, and `all_gather_rows` accepts the rows,
  /// hidden size and type of any arguments that it approves.
  [[nodiscard]] Support supports(Collective collective, std::size_t count, DataType type,
                                 const CallOptions& options = {}) const;
  [[nodiscard]] Support supports(const RmsNormArguments& arguments,
                                 const CallOptions& options = {}) const;

  /// Waits for `stream`, then does `check`. Local.
  void synchronize(Stream stream = {});

  /// Changes this rank's time-out, also for calls that are waiting, queued or captured. Local, from
  /// any thread.
  void set_timeout(std::chrono::milliseconds timeout);

  /// Eager calls, and the replays of graphs that are captured from now on, run in the order of
  /// their launches whatever their streams, as under NCCL. That order must be alike on all ranks.
  /// It adds event nodes to each graph, which CUDA refuses in a conditional node's body and in a
  /// launch from the device. Local.
  void order_replays();

  /// Throws if the communicator has failed, also in a replay. Local: it reads a few words of host
  /// memory, and does not wait.
  void check() const;

  /// Local, from any thread, and does not wait.
  [[nodiscard]] Backlog backlog() const;

  /// Counts a call as refused, in the order of `stream`. For a layer above this class that rejects
  /// a collective's arguments by itself. The calls above count their own refusals. Local. Where
  /// `stream` can take no work, it waits for this communicator's queued calls.
  void refuse(std::string_view reason, Stream stream = {});

  /// Fails the communicator on every rank, with `reason` in their errors. For a rank that has to
  /// skip a call. Local, from any thread.
  void abort(std::string_view reason);

  /// UserBuffersManager::suspend and `resume` for this communicator's scratch alone. The heap and
  /// the other communicators stay usable. Collective, and the manager must be alive and awake.
  void suspend();
  void resume();

  /// These two are of the group.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int world_size() const;
  /// The manager's number for each rank of the group.
  [[nodiscard]] std::vector<int> world_ranks() const;

 private:
  friend struct detail::Access;

  explicit Communicator(std::shared_ptr<detail::CommunicatorCore> core) noexcept;

  std::shared_ptr<detail::CommunicatorCore> core_;
};

}  // namespace ub
