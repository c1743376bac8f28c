// Registration, and the steps in which the ranks map each other's registered memory.

#include <algorithm>
#include <set>

#include <userbuffers/registration.hpp>

#include "collectives/buffers.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"

namespace ub {
namespace detail {

/// The state behind a Registration.
class RegistrationCore {
 public:
  RegistrationCore() = default;
  RegistrationCore(const RegistrationCore&) = delete;
  RegistrationCore& operator=(const RegistrationCore&) = delete;
  ~RegistrationCore() {
    for (const KnownAllocationPointer& known : allocations_) known->remove_registration();
  }

  void add(const KnownAllocationPointer& known) {
    known->add_registration();
    allocations_.push_back(known);
    bytes_ += known->allocation.size;
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::vector<KnownAllocationPointer> allocations_;
  std::size_t bytes_ = 0;
};

namespace {

using Allocations = std::vector<KnownAllocationPointer>;

struct Offer {
  std::uint64_t token;
  std::uint64_t row;
  std::uint64_t size;
  IpcDriver::Handle handle;
};

/// Memory that cannot be exported or mapped is no error, since calls on it are right anyway.
bool succeeds(const ManagerCore& manager, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    manager.log().info(fmt::format("an allocation stays unregistered: {}", error.what()));
    return false;
  }
}

/// It leaves in `wanted` only those that it offers, and those that are mapped already.
std::vector<Offer> export_all(const ManagerCore& manager, Allocations& wanted) {
  std::vector<Offer> offers;
  std::erase_if(wanted, [&](const KnownAllocationPointer& known) {
    return !known->is_mapped && !succeeds(manager, [&] {
      offers.push_back({known->token, static_cast<std::uint64_t>(known->row),
                        known->allocation.size,
                        manager.driver().ipc->export_allocation(known->allocation)});
      known->is_exported = true;
    });
  });
  return offers;
}

void map_offer(const ManagerCore& manager, int peer, const Offer& offer) {
  if (!manager.registry())
    fail(ErrorCode::system, "rank {} offered memory that no rank can map", peer);
  MemoryPointer mapping = manager.driver().ipc->import_allocation(offer.handle, offer.size);
  enter_mapping(manager.driver(), manager.segment_table(), offer.row,
                manager.nodes().local_index_of(peer), *mapping, offer.size);
  manager.peer_allocations().add(offer.token, std::move(mapping));
}

/// Gives the tokens of those that it could not map.
std::vector<std::uint64_t> map_all(const ManagerCore& manager,
                                   const std::vector<std::string>& offers) {
  std::vector<std::uint64_t> unmapped;
  for (const int peer : manager.nodes().near()) {
    if (peer == manager.rank()) continue;
    for (const Offer& offer : decode_records<Offer>(offers[peer])) {
      if (!succeeds(manager, [&] { map_offer(manager, peer, offer); }))
        unmapped.push_back(offer.token);
    }
  }
  return unmapped;
}

/// Closes this rank's mappings of the tokens that the ranks have named, and gives all of those.
std::set<std::uint64_t> close_all(const ManagerCore& manager,
                                  const std::vector<std::string>& named) {
  std::set<std::uint64_t> tokens;
  for (const std::string& of_rank : named) {
    for (const std::uint64_t token : decode_records<std::uint64_t>(of_rank)) {
      tokens.insert(token);
      if (manager.registry()) manager.peer_allocations().close(token);
    }
  }
  return tokens;
}

/// Adds the allocations of a range to `all`, unless they are there already.
void add_range(const ManagerCore& manager, const void* data, std::size_t bytes, Allocations& all,
               Registry::Finder finder = &IpcDriver::find_exportable) {
  constexpr std::string_view name = "the memory to register";
  check_address({name, data, bytes});
  const bool is_outside_heap = bytes != 0 && !manager.locate(data, bytes, {}, name);
  if (!is_outside_heap || !manager.registry()) return;
  for (KnownAllocationPointer& known : manager.registry()->of_range(data, bytes, finder)) {
    if (std::ranges::find(all, known) == all.end()) all.push_back(std::move(known));
  }
}

/// Collective. `choose` gives this rank's allocations, and `record` gets each that all peers have
/// mapped.
void map_allocations(ManagerCore& manager, const std::function<Allocations()>& choose,
                     const std::function<void(const KnownAllocationPointer&)>& record) {
  Allocations wanted;
  const auto offers = manager.group().gather_bytes("registering memory", [&] {
    manager.failure()->check();
    wanted = choose();
    return encode_records(export_all(manager, wanted));
  });
  // After a failure nothing is closed, since a late peer may still read the memory.
  const auto released = manager.group().gather_bytes("ending registrations", [&] {
    manager.failure()->check();
    return manager.registry() ? encode_records(manager.registry()->take_released()) : "";
  });
  const auto refusals = manager.group().gather_bytes("mapping registered memory", [&] {
    close_all(manager, released);  // First, since a new allocation may have an old one's address.
    return encode_records(map_all(manager, offers));
  });

  // An allocation is read in place by every peer or by none.
  const std::set<std::uint64_t> unmapped = close_all(manager, refusals);
  manager.group().agree("recording registered memory", [&] {
    for (const KnownAllocationPointer& known : wanted) {
      known->is_mapped = !unmapped.contains(known->token);
      if (known->is_mapped) record(known);
    }
  });
}

/// Collective. A newcomer's allocations are mapped when it joins.
Registration register_allocations(ManagerCore& manager,
                                  const std::function<Allocations()>& choose) {
  const auto setup = manager.begin_setup();
  auto core = make_fork_safe<RegistrationCore>();
  const auto add = [&](const KnownAllocationPointer& known) { core->add(known); };
  if (manager.is_alone()) {
    std::ranges::for_each(choose(), add);
  } else {
    const auto choose_if_usable = [&] {
      manager.check_usable();
      return choose();
    };
    map_allocations(manager, choose_if_usable, add);
  }
  manager.log().info(fmt::format("registered memory: peers have mapped {} bytes", core->bytes()));
  return Access::wrap<Registration>(std::move(core));
}

/// Local.
Registration offer_range(ManagerCore& manager, const void* data, std::size_t bytes, Offers::By by) {
  manager.check_usable();
  Allocations all;
  add_range(manager, data, bytes, all,
            by == Offers::By::handle ? &IpcDriver::find_exportable : &IpcDriver::find_virtual);
  auto core = make_fork_safe<RegistrationCore>();
  succeeds(manager, [&] {
    for (const KnownAllocationPointer& known : all) {
      if (manager.is_alone() || manager.offer(known, by)) core->add(known);
    }
  });
  return Access::wrap<Registration>(std::move(core));
}

}  // namespace

void renew_registrations(ManagerCore& manager) {
  Registry& registry = *manager.registry();
  map_allocations(
      manager, [&] { return registry.registered(&IpcDriver::find_exportable); },
      &KnownAllocation::tell_kernels);
  manager.group().agree("offering its virtual memory", [&] {
    succeeds(manager, [&] {
      for (const KnownAllocationPointer& known : registry.registered(&IpcDriver::find_virtual)) {
        if (manager.offer(known, Offers::By::descriptor)) known->tell_kernels();
      }
    });
  });
}

}  // namespace detail

Registration::Registration(std::shared_ptr<detail::RegistrationCore> core) noexcept
    : core_(std::move(core)) {}

std::size_t Registration::mapped_bytes() const noexcept { return core_ ? core_->bytes() : 0; }

Registration UserBuffersManager::register_memory(const void* data, std::size_t bytes) {
  const std::span range(static_cast<const std::byte*>(data), bytes);
  return register_memory({&range, 1});
}

Registration UserBuffersManager::register_memory(
    std::span<const std::span<const std::byte>> ranges) {
  detail::ManagerCore& core = *detail::Access::core(*this);
  return detail::register_allocations(core, [&] {
    detail::Allocations all;
    for (const auto range : ranges) detail::add_range(core, range.data(), range.size(), all);
    return all;
  });
}

Registration UserBuffersManager::register_virtual_memory(const void* data, std::size_t bytes) {
  return detail::offer_range(*detail::Access::core(*this), data, bytes,
                             detail::Offers::By::descriptor);
}

Registration UserBuffersManager::register_memory_locally(const void* data, std::size_t bytes) {
  return detail::offer_range(*detail::Access::core(*this), data, bytes, detail::Offers::By::handle);
}

Registration UserBuffersManager::register_graph_inputs() {
  detail::ManagerCore& core = *detail::Access::core(*this);
  return detail::register_allocations(
      core, [&] { return core.registry() ? core.registry()->of_graphs() : detail::Allocations(); });
}

}  // namespace ub
