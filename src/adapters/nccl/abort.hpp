#pragma once

// Aborts that do not wait for another communicator's kernel.
//
// NCCL's abort frees pinned memory, which waits for the whole GPU. Meanwhile other threads' calls
// to CUDA may block too. So each step that calls CUDA runs on a thread of its own, and the caller
// goes on to the next step if that takes too long.

#include <string_view>

#include "adapters/nccl/side_table.hpp"

namespace ub::detail::stand_in {

/// Stops the carried calls that are running or may be replayed, and carries no more.
void interrupt(Entry& entry, std::string_view reason);

/// Interrupts the communicator, and has NCCL abort it. `entry` may be null.
Result abort_communicator(ncclComm* comm, EntryPointer entry);

/// Gives the steps that aborts have left running a moment to end, once no carried call can hold
/// them up. Many programs go on to cudaDeviceReset.
void finish_aborts();

}  // namespace ub::detail::stand_in
