#include <mpi.h>

#include <algorithm>
#include <utility>

#include <userbuffers/registration.hpp>

#include "implementation.hpp"

namespace ub::bench {
namespace {

/// The registration ends before the memory is freed.
struct Registered {
  std::shared_ptr<void> memory;
  Registration registration;
};

}  // namespace

Buffers allocate_registered(Baselines& baselines, UserBuffersManager& manager, Platform& platform,
                            const Flags& flags) {
  Buffers buffers = allocate_buffers(flags, ordinary_memory(platform));
  Registration registration =
      manager.register_memory(buffers.input, std::max(buffers.capacity, sizeof(float)));
  int is_mapped = registration.mapped_bytes() != 0 ? 1 : 0;
  buffers.owners.push_back(std::make_shared<Registered>(
      Registered{buffers.owner_of(buffers.input), std::move(registration)}));
  MPI_Allreduce(MPI_IN_PLACE, &is_mapped, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (is_mapped == 0) {
    baselines.notes.emplace_back(
        "registered memory: not mapped: it could not be exported, so these are the times of "
        "ordinary memory");
  }
  return buffers;
}

}  // namespace ub::bench
