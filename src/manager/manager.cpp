#include <atomic>
#include <mutex>
#include <utility>

#include <userbuffers/manager.hpp>

#include "bootstrap/threads.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"

namespace ub {

using detail::Access;
using detail::fail;
using detail::ManagerCore;

namespace {

// Not destroyed at exit, when MPI and CUDA may already be gone.
std::atomic<UserBuffersManager*> instance = nullptr;
std::mutex initializing;

/// Ranks are made on threads of their own, whose current device is not the caller's.
void place_from_here(ManagerOptions& options) {
  detail::default_to_local_rank(options);
  const detail::Settings settings = detail::resolve_settings(options);
  if (settings.device.kind == detail::DeviceChoice::Kind::current &&
      settings.backend != Backend::host) {
    options.device = Device::ordinal(detail::current_gpu());
  }
}

}  // namespace

void detail::check_whole_group(std::span<const UserBuffersManager> managers) {
  if (managers.empty()) fail(ErrorCode::invalid_argument, "no managers were given");
  for (std::size_t place = 0; place < managers.size(); ++place) {
    const ManagerCore& core = *Access::core(managers[place]);
    if (std::cmp_not_equal(core.rank(), place) ||
        std::cmp_not_equal(core.world_size(), managers.size()) ||
        core.group_id() != Access::core(managers[0])->group_id()) {
      fail(ErrorCode::invalid_argument,
           "the managers must be all ranks of one group, in order, but number {} of {} is rank {} "
           "of a group of {}",
           place, managers.size(), core.rank(), core.world_size());
    }
  }
}

UserBuffersManager& UserBuffersManager::initialize(const Bootstrap& bootstrap,
                                                   const ManagerOptions& options) {
  const std::unique_lock lock(initializing, std::try_to_lock);
  if (!lock || is_initialized()) {
    fail(ErrorCode::invalid_state,
         "the process-wide manager exists already; finalize it, or make an ordinary one");
  }
  return *(instance = new UserBuffersManager(bootstrap, options));
}

UserBuffersManager& UserBuffersManager::get_instance() {
  UserBuffersManager* manager = instance;
  if (manager == nullptr) {
    fail(ErrorCode::invalid_state, "there is no process-wide manager; call initialize first");
  }
  return *manager;
}

bool UserBuffersManager::is_initialized() noexcept { return instance != nullptr; }

void UserBuffersManager::finalize() noexcept { delete instance.exchange(nullptr); }

UserBuffersManager::UserBuffersManager(const Bootstrap& bootstrap, const ManagerOptions& options)
    : core_(detail::make_fork_safe<ManagerCore>(bootstrap, options)) {}

UserBuffersManager::UserBuffersManager(std::shared_ptr<ManagerCore> core) noexcept
    : core_(std::move(core)) {}

std::vector<UserBuffersManager> UserBuffersManager::create_all(int world_size,
                                                               const ManagerOptions& options) {
  detail::check_world_size(world_size);
  return create_all(std::vector(static_cast<std::size_t>(world_size), options));
}

std::vector<UserBuffersManager> UserBuffersManager::create_all(
    std::span<const ManagerOptions> options) {
  const std::vector<Bootstrap> bootstraps = thread_bootstraps(static_cast<int>(options.size()));
  std::vector<ManagerOptions> placed(options.begin(), options.end());
  std::vector<UserBuffersManager> managers;
  for (ManagerOptions& rank_options : placed) {
    place_from_here(rank_options);
    managers.push_back(UserBuffersManager(nullptr));
  }
  detail::run_together(placed.size(), [&](std::size_t rank) {
    managers[rank] = UserBuffersManager(bootstraps[rank], placed[rank]);
  });
  return managers;
}

UserBuffersManager UserBuffersManager::newcomer(std::span<const std::byte> blueprint,
                                                const ManagerOptions& options) {
  return UserBuffersManager(
      detail::make_fork_safe<ManagerCore>(detail::Blueprint::decode(blueprint), options));
}

UserBuffersManager::UserBuffersManager(UserBuffersManager&& other) noexcept = default;

UserBuffersManager& UserBuffersManager::operator=(UserBuffersManager&& other) noexcept {
  UserBuffersManager taken(std::move(other));
  std::swap(core_, taken.core_);
  return *this;
}

UserBuffersManager::~UserBuffersManager() {
  if (core_) core_->close();
}

void UserBuffersManager::reserve(std::size_t bytes) { Access::core(*this)->reserve(bytes); }

void UserBuffersManager::reserve_all(std::span<UserBuffersManager> managers, std::size_t bytes) {
  detail::check_whole_group(managers);
  detail::run_together(managers.size(), [&](std::size_t rank) { managers[rank].reserve(bytes); });
}

void UserBuffersManager::suspend(Contents contents) { Access::core(*this)->suspend(contents); }
void UserBuffersManager::resume() { Access::core(*this)->resume(); }

bool UserBuffersManager::is_asleep() const { return Access::core(*this)->is_asleep(); }

void UserBuffersManager::suspend_all(std::span<UserBuffersManager> managers, Contents contents) {
  detail::check_whole_group(managers);
  detail::run_together(managers.size(),
                       [&](std::size_t rank) { managers[rank].suspend(contents); });
}

void UserBuffersManager::resume_all(std::span<UserBuffersManager> managers) {
  detail::check_whole_group(managers);
  detail::run_together(managers.size(), [&](std::size_t rank) { managers[rank].resume(); });
}

void UserBuffersManager::recover(const Bootstrap& bootstrap,
                                 std::optional<std::chrono::milliseconds> timeout) {
  Access::core(*this)->recover(bootstrap, timeout);
}

std::vector<std::byte> UserBuffersManager::blueprint() const {
  return Access::core(*this)->blueprint().encode();
}

void UserBuffersManager::refuse_setup(ErrorCode code, const std::string& reason) {
  // A code of 0 would tell the peers that the step has succeeded.
  const ErrorCode told = static_cast<int>(code) == 0 ? ErrorCode::invalid_argument : code;
  detail::ManagerCore& core = *Access::core(*this);
  const auto setup = core.begin_setup();
  core.group().agree("checking its arguments", [&] { throw Error(told, reason); });
  throw Error(told, reason);  // The step has thrown on every rank.
}

Region UserBuffersManager::allocate(std::size_t bytes, Stream stream,
                                    const AllocateOptions& options) {
  ManagerCore& core = *Access::core(*this);
  return Access::region(core.heap(), core.allocate(bytes, stream, options));
}

void UserBuffersManager::free(void* address) {
  if (address != nullptr) Access::core(*this)->heap()->free(address);
}

void UserBuffersManager::free(void* address, Stream stream) {
  if (address != nullptr) Access::core(*this)->heap()->free(address, stream);
}

void UserBuffersManager::mark_used(const void* pointer, Stream stream) {
  Access::core(*this)->heap()->add_user(pointer, stream);
}

std::optional<Descriptor> UserBuffersManager::find(const void* pointer) const {
  return Access::core(*this)->heap()->find(pointer);
}

Usage UserBuffersManager::usage() const { return Access::core(*this)->usage(); }
int UserBuffersManager::rank() const { return Access::core(*this)->rank(); }
int UserBuffersManager::world_size() const { return Access::core(*this)->world_size(); }
Backend UserBuffersManager::backend() const { return Access::core(*this)->placement().backend; }
int UserBuffersManager::device() const { return Access::core(*this)->placement().ordinal; }
std::string UserBuffersManager::describe() const { return Access::core(*this)->describe(); }

}  // namespace ub
