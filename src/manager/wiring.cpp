#include "manager/wiring.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/identity.hpp"
#include "transport/control/sockets.hpp"

namespace ub::detail {
namespace {

std::string device_of(const Placement& placement) {
  if (placement.backend != Backend::cuda) return "the host";
  return fmt::format("GPU {} ({})", placement.ordinal, placement.gpu.uuid);
}

}  // namespace

Wiring::Wiring(Group& group, const Placement& placement, Driver driver,
               const Preferences& preferences, Log log)
    : group_(group),
      nodes_(placement.nodes),
      device_(device_of(placement)),
      driver_(std::move(driver)),
      preferences_(preferences),
      log_(log),
      shares_stream_(placement.shares_within_process),
      is_pinned_(preferences.mapping == Mapping::pinned),
      mapping_reason_(preferences.mapping == Mapping::automatic ? "auto" : "asked for") {
  link_node();
}

Wiring::Wiring(Group& group, const Placement& placement, Driver driver, bool is_pinned, Log log)
    : group_(group),
      nodes_(placement.nodes),
      device_(device_of(placement)),
      driver_(std::move(driver)),
      log_(log),
      shares_stream_(false),
      has_chosen_(true),
      is_pinned_(is_pinned),
      mapping_reason_("that of its blueprint") {
  unlink();
}

void Wiring::link_node() {
  struct Process {
    std::uint64_t identity;
    bool shares_stream;
  };
  std::vector<FileDescriptor> sockets = connect_ranks(group_, nodes_);
  const auto processes = group_.gather("watching its peers", [&] {
    links_ = std::make_unique<PeerLinks>(std::move(sockets));
    return Process{process_identity(), shares_stream_};
  });
  does_any_share_stream_ = std::ranges::any_of(processes, &Process::shares_stream);
  process_mates_ = {};
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && processes[rank].identity == process_identity())
      process_mates_.add(rank);
  }
  is_linked_ = true;
}

void Wiring::open_network() {
  if (!nodes_.are_several()) return;
  fabric_ = open_ucx(group_, nodes_);
  links_->attach(fabric_);
}

SharedMemory Wiring::map_segment(std::size_t bytes) {
  if (has_chosen_) return map_as_chosen(bytes);
  SharedMemory memory = choose_and_map(bytes);
  open_network();
  has_chosen_ = true;
  return memory;
}

SharedMemory Wiring::map_scratch(Group& group, const Nodes& nodes, std::size_t bytes) {
  if (!is_linked_) return reserve_scratch(nodes, bytes);
  if (&group == &group_) return map_by(nccl_.get(), site(), bytes);
  const MappingSite members{group, nodes, *driver_.memory, device_};
  // All ranks of an NCCL communicator take part in each of its windows.
  const auto nccl = nccl_ ? open_nccl(members, driver_, preferences_.nccl) : nullptr;
  return map_by(nccl.get(), members, bytes);
}

SharedMemory Wiring::map_by(NcclMapping* nccl, const MappingSite& site, std::size_t bytes) {
  SharedMemory memory;
  if (is_pinned_) {
    memory = map_pinned(site, *links_, bytes, driver_.numa_node);
  } else {
    memory = nccl != nullptr ? nccl->map(site, bytes) : map_by_ipc(site, *links_, bytes);
  }
  prove_mapping(site, memory);
  return memory;
}

SharedMemory Wiring::map_as_chosen(std::size_t bytes) {
  if (!is_pinned_ && is_linked_) return map_by(nccl_.get(), site(), bytes);
  SharedMemory memory(nodes_.near().size());
  group_.agree("creating memory", [&] {
    memory[nodes_.local_index_of(group_.rank())] =
        driver_.memory->create_shared(std::max(bytes, probe_bytes));
  });
  return memory;
}

SharedMemory Wiring::run_tests(std::size_t bytes) {
  SharedMemory memory = map_by(nccl_.get(), site(), bytes);
  has_passed_self_test_ = nodes_.count() < nodes_.world_size() && !does_any_share_stream_ &&
                          run_self_test(site(), memory);
  return memory;
}

SharedMemory Wiring::map_and_test(std::size_t bytes) {
  const SharedMemory tested = run_tests(is_pinned_ ? probe_bytes : bytes);
  return is_pinned_ ? map_as_chosen(bytes) : tested;
}

// A step's error is the same on every rank, so all take the same turns here.
SharedMemory Wiring::choose_and_map(std::size_t bytes) {
  const bool insists = preferences_.mapping == Mapping::nccl;
  if (insists || (preferences_.mapping == Mapping::automatic && preferences_.has_nccl_bootstrap)) {
    try {
      nccl_ = open_nccl(site(), driver_, preferences_.nccl);
      if (!insists) mapping_reason_ = "auto, and NCCL is the bootstrap";
      return map_and_test(bytes);
    } catch (const Error& error) {
      if (insists || !may_lack_a_path(error)) throw;
      nccl_.reset();
      mapping_reason_ = fmt::format("auto, and nccl did not work: {}", error.what());
    }
  }
  try {
    return map_and_test(bytes);
  } catch (const Error& error) {
    if (is_pinned_ || !may_lack_a_path(error)) throw;
    return fall_back(error, bytes);
  }
}

SharedMemory Wiring::fall_back(const Error& error, std::size_t bytes) {
  if (preferences_.mapping == Mapping::automatic) {
    is_pinned_ = true;
    mapping_reason_ = fmt::format("auto, and ipc did not work: {}", error.what());
    try {
      SharedMemory memory = map_and_test(bytes);
      if (group_.rank() == 0)
        log_.warn(fmt::format("the ranks meet in pinned host memory, since {}", error.what()));
      return memory;
    } catch (const Error& second) {
      if (preferences_.network == Network::off || !may_lack_a_path(second)) throw;
      is_pinned_ = false;
      mapping_reason_ = fmt::format("auto, and pinned did not work: {}", second.what());
    }
  }
  if (preferences_.network == Network::off || !split_nodes()) throw error;
  split_reason_ = fmt::format("; ranks of one machine were split, since {}", error.what());
  if (group_.rank() == 0) {
    log_.warn(fmt::format("the nodes are {}{}", nodes_.describe(), split_reason_));
  }
  // A socket to another node would tell of a rank's leaving ahead of its last messages.
  link_node();
  return map_and_test(bytes);
}

bool Wiring::split_nodes() {
  Nodes split = split_by_reach(site(), map_by_ipc(site(), *links_, 0, Unmappable::is_null));
  return std::exchange(nodes_, std::move(split)).count() != nodes_.count();
}

std::string Wiring::describe() const {
  std::string mapping = driver_.device >= 0 ? "ipc, over CUDA virtual memory" : "ipc, over memfd";
  if (nccl_) mapping = "nccl, over the windows of " + nccl_->describe();
  if (is_pinned_) mapping = "pinned, over host memory";
  if (!is_linked_) return fmt::format("mapping: {} (no peer is mapped)\nnetwork: off", mapping);
  const std::string network = fabric_
                                  ? fmt::format("ucx, {} (the nodes are {}{})", fabric_->describe(),
                                                nodes_.describe(), split_reason_)
                                  : "off (all ranks are on one node)";
  return fmt::format("mapping: {} ({}; proven by stores and loads{})\nnetwork: {}", mapping,
                     mapping_reason_, has_passed_self_test_ ? ", and by the self-test" : "",
                     network);
}

}  // namespace ub::detail
