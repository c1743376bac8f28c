#include "adapters/torch/group.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "adapters/torch/cuda.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<GroupName, std::shared_ptr<Group>> groups;
  detail::ForkHooks hooks{
      {[this] { mutex.lock(); }, [this] { mutex.unlock(); }, [this] { mutex.unlock(); }}};
};

/// Not destroyed at exit, when CUDA may already be gone. A fork waits for its lock, since the child
/// looks groups up too, if only to be told that they are its parent's.
Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

}  // namespace

Group::Group(std::shared_ptr<Heap> heap, Communicator communicator)
    : heap_(std::move(heap)), communicator_(std::move(communicator)), device_(manager().device()) {}

std::shared_ptr<Group> Group::open(const GroupName& name, std::shared_ptr<Heap> heap,
                                   Communicator communicator) {
  std::shared_ptr<Group> group(new Group(std::move(heap), std::move(communicator)));
  const std::scoped_lock lock(registry().mutex);
  if (!registry().groups.emplace(name, group).second) {
    detail::fail(ErrorCode::invalid_state, "another thread has taken the name '{}' meanwhile",
                 name.value_or(""));
  }
  return group;
}

std::shared_ptr<Group> Group::find(const GroupName& name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().groups.find(name);
  if (found != registry().groups.end()) {
    found->second->birth_.check();
    return found->second;
  }
  if (!name) {
    detail::fail(ErrorCode::invalid_state,
                 "group_name is left out, and there is no process-wide manager; call "
                 "userbuffers.initialize first");
  }
  detail::fail(ErrorCode::invalid_argument,
               "group_name is '{0}', and no manager or sub-group has that name; call "
               "userbuffers.initialize(..., name='{0}') first",
               *name);
}

std::vector<std::shared_ptr<Group>> Group::named_or_all(const GroupName& name) {
  const std::scoped_lock lock(registry().mutex);
  const bool is_known = registry().groups.contains(name);
  std::vector<std::shared_ptr<Group>> groups;
  for (const auto& [own_name, group] : registry().groups) {
    if ((!is_known || own_name == name) && !group->birth_.is_inherited()) groups.push_back(group);
  }
  return groups;
}

void Group::close(const GroupName& name) {
  std::unique_lock lock(registry().mutex);
  const auto taken = registry().groups.extract(name);
  lock.unlock();
}

Stream Group::stream() const { return device_ < 0 ? Stream() : current_stream(device_); }

}  // namespace ub::pytorch
