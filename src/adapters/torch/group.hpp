#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <userbuffers/communicator.hpp>
#include <userbuffers/manager.hpp>

#include "adapters/torch/heap.hpp"
#include "adapters/torch/open_requests.hpp"
#include "adapters/torch/refusals.hpp"
#include "base/fork.hpp"

namespace ub::pytorch {

/// Nothing stands for the process-wide manager.
using GroupName = std::optional<std::string>;

/// Ends a wait whose exception Python raises by itself, as soon as the operator has returned.
struct Interrupted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A communicator and its manager's heap, which operators find by name. Thread-safe.
class Group {
 public:
  /// The group lasts until `close`, and until the calls that are under way have ended.
  static std::shared_ptr<Group> open(const GroupName& name, std::shared_ptr<Heap> heap,
                                     Communicator communicator);
  /// Throws if there is none, or if it belongs to the parent of this forked process.
  static std::shared_ptr<Group> find(const GroupName& name);
  /// The group of that name, or every group if none has it. A parent's groups are left out.
  static std::vector<std::shared_ptr<Group>> named_or_all(const GroupName& name);
  static void close(const GroupName& name);

  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return heap_; }
  [[nodiscard]] UserBuffersManager& manager() const { return heap_->manager(); }
  [[nodiscard]] Communicator& communicator() { return communicator_; }
  [[nodiscard]] OpenRequests& requests() { return requests_; }
  /// A CUDA ordinal, or -1 for the host.
  [[nodiscard]] int device() const { return device_; }
  /// PyTorch's current one.
  [[nodiscard]] Stream stream() const;

  /// Runs `collective(communicator, stream)`.
  template <class Collective>
  void enqueue(Collective collective) {
    const Stream current = stream();
    hand_over_collective();
    try {
      collective(communicator_, current);
    } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): see Interrupted
    }
  }

 private:
  Group(std::shared_ptr<Heap> heap, Communicator communicator);

  detail::Birth birth_;
  std::shared_ptr<Heap> heap_;
  Communicator communicator_;
  OpenRequests requests_;
  int device_;
};

}  // namespace ub::pytorch
