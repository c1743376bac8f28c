// The part of the Wiring that puts other memory behind the addresses that it has mapped.

#include "manager/wiring.hpp"

namespace ub::detail {

void Wiring::check_can_rewire() const {
  if (!nccl_) return;
  fail(ErrorCode::unsupported,
       "under the mapping nccl, NCCL owns the addresses, so they cannot outlive their memory; set "
       "USERBUFFERS_MAPPING=ipc");
}

void Wiring::unlink() {
  is_linked_ = false;
  links_ = std::make_unique<PeerLinks>(std::vector<FileDescriptor>(group_.size()));
  fabric_.reset();
}

void Wiring::link_again() {
  link_node();
  run_tests(probe_bytes);
  open_network();
}

SharedMemory Wiring::reserve_scratch(const Nodes& nodes, std::size_t bytes) const {
  bytes = std::max(bytes, probe_bytes);
  SharedMemory memory(nodes.near().size());
  for (MemoryPointer& one : memory) {
    one = is_pinned_ ? driver_.memory->pin(host_driver().backing->reserve(bytes))
                     : driver_.backing->reserve(bytes);
  }
  return memory;
}

void Wiring::vacate(const Roster& roster, const SharedMemory& memory, Whose whose,
                    Vacancy vacancy) const {
  for (int index = 0; index < std::ssize(memory); ++index) {
    const int rank = roster.world_rank_at(index);
    const bool is_meant = rank == group_.rank() ? whose == Whose::all : !shares_process_with(rank);
    if (is_meant && memory[index]) driver_.backing->vacate(*memory[index], vacancy);
  }
}

void Wiring::vacate_segment(const SharedMemory& memory, Whose whose) const {
  vacate(Roster(nodes_), memory, whose, Vacancy::is_unmapped);
}

void Wiring::vacate_scratch(const Roster& roster, const SharedMemory& memory, Whose whose) const {
  if (!is_pinned_) vacate(roster, memory, whose, Vacancy::is_stubbed);
}

void Wiring::commit_scratch(Memory& own) const {
  is_pinned_ ? commit_pinned(driver_, own) : driver_.backing->commit(own);
}

void Wiring::remap_segment(SharedMemory& memory) {
  if (!is_pinned_) remap_scratch(group_, nodes_, memory);
}

void Wiring::remap_scratch(Group& group, const Nodes& nodes, SharedMemory& memory) {
  const MappingSite members{group, nodes, *driver_.memory, device_};
  if (is_pinned_) return remap_pinned(members, *links_, memory, driver_);
  remap_by_ipc(members, *links_, memory, [&](Memory& place, const FileDescriptor& descriptor) {
    driver_.backing->import_into(place, descriptor);
  });
}

}  // namespace ub::detail
