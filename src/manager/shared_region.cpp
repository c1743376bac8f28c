// SharedRegion, and the manager's calls that begin and end one.

#include <userbuffers/shared_region.hpp>

#include "base/asleep.hpp"
#include "bootstrap/threads.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"

namespace ub {

using detail::Access;
using detail::fail;

namespace {

std::shared_ptr<detail::Share> live(const std::weak_ptr<detail::Share>& weak) {
  auto share = weak.lock();
  if (!share || !share->is_shared())
    fail(ErrorCode::invalid_state, "this SharedRegion is empty, or has been unshared");
  share->birth().check();
  return share;
}

void check_one_each(std::span<const UserBuffersManager> managers, std::size_t count,
                    std::string_view what) {
  if (count != managers.size()) {
    fail(ErrorCode::invalid_argument, "{} managers were given, and {} {}", managers.size(), count,
         what);
  }
}

}  // namespace

const Peers& SharedRegion::peers() const {
  const auto share = live(share_);
  if (manager_->is_asleep()) detail::fail_since_asleep();
  return share->peers();
}

void SharedRegion::synchronize(Stream stream) const {
  const auto share = live(share_);
  wait_for(*manager_->driver().streams, stream);
  share->check();
}

SharedRegion UserBuffersManager::share(const void* pointer) {
  const auto& core = Access::core(*this);
  return Access::shared_region(core, core->share(pointer));
}

void UserBuffersManager::unshare(const SharedRegion& shared, Stream stream) {
  Access::core(*this)->unshare(Access::share(shared), stream);
}

std::vector<SharedRegion> UserBuffersManager::share_all(std::span<UserBuffersManager> managers,
                                                        std::span<const void* const> pointers) {
  detail::check_whole_group(managers);
  check_one_each(managers, pointers.size(), "pointers");
  std::vector<SharedRegion> shared(managers.size());
  detail::run_together(managers.size(), [&](std::size_t rank) {
    shared[rank] = managers[rank].share(pointers[rank]);
  });
  return shared;
}

void UserBuffersManager::unshare_all(std::span<UserBuffersManager> managers,
                                     std::span<const SharedRegion> shared,
                                     std::span<const Stream> streams) {
  detail::check_whole_group(managers);
  check_one_each(managers, shared.size(), "shared regions");
  check_one_each(managers, streams.size(), "streams");
  detail::run_together(managers.size(), [&](std::size_t rank) {
    managers[rank].unshare(shared[rank], streams[rank]);
  });
}

}  // namespace ub
