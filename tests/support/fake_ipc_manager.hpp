#pragma once

#include <barrier>

#include "bootstrap/threads.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"
#include "support/fake_ipc.hpp"

namespace ub::test {

/// A host manager that can map `ipc`'s memory, and has the host's streams unless it is given
/// others.
inline UserBuffersManager manager_with_fake_ipc(
    const Bootstrap& bootstrap, const ManagerOptions& options, const std::shared_ptr<FakeIpc>& ipc,
    const std::shared_ptr<detail::StreamDriver>& streams = nullptr) {
  const auto open = [&](const detail::Placement& /*placement*/) {
    detail::Driver driver = detail::host_driver();
    driver.ipc = ipc;
    if (streams) driver.streams = streams;
    return driver;
  };
  return detail::Access::wrap<UserBuffersManager>(
      std::make_shared<detail::ManagerCore>(bootstrap, options, detail::Machine{.open = open}));
}

/// Runs `scenario(manager, barrier)` on two threads, whose host managers can map `ipc`'s memory.
template <class Scenario>
void with_two_managers(const std::shared_ptr<FakeIpc>& ipc, Scenario scenario) {
  const std::vector<Bootstrap> bootstraps = thread_bootstraps(2);
  const ManagerOptions options{.backend = Backend::host, .heap_size = 1};
  std::barrier both(2);
  detail::run_together(2, [&](std::size_t rank) {
    auto manager = manager_with_fake_ipc(bootstraps[rank], options, ipc);
    scenario(manager, [&] { both.arrive_and_wait(); });
  });
}

}  // namespace ub::test
