#pragma once

#include <memory>

#include <userbuffers/export.hpp>
#include <userbuffers/types.hpp>

namespace ub {

struct Peers;  // In userbuffers/peers.hpp.

namespace detail {
class ManagerCore;
class Share;
struct Access;
}  // namespace detail

/// What UserBuffersManager::share gives: a region of every rank, for the user's own kernels.
///
/// Keep it, or the manager, for as long as kernels use its `peers`. Destroying it is local, and
/// does not unshare: the memory then stays out of use until the manager ends.
class USERBUFFERS_API SharedRegion {
 public:
  SharedRegion() noexcept = default;

  /// Throws once it has been unshared.
  [[nodiscard]] const Peers& peers() const;

  /// Waits for `stream`, and throws if a barrier or anything else of the manager has failed. Local.
  void synchronize(Stream stream = {}) const;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::ManagerCore> manager_;
  std::weak_ptr<detail::Share> share_;
};

}  // namespace ub
