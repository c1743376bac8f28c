#include "device/cuda/pinning.hpp"

#include <array>
#include <cctype>
#include <fstream>
#include <map>
#include <mutex>

#include "base/fork.hpp"
#include "base/quantities.hpp"

namespace ub::detail {
namespace {

/// The ranks of one process have the same mapping, which CUDA pins once for all of its GPUs.
struct Pins {
  struct Entry {
    MemoryPointer memory;
    std::weak_ptr<Memory> handle;
  };

  std::mutex mutex;
  std::map<const void*, Entry> by_address;
};

}  // namespace

void pin(const Memory& memory) {
  check_cuda(cudaHostRegister(memory.data(), memory.size(),
                              cudaHostRegisterMapped | cudaHostRegisterPortable),
             fmt::format("pinning {} of host memory", format_size(memory.size())));
}

void unpin(const Memory& memory) {
  const cudaError_t result = cudaHostUnregister(memory.data());
  if (result != cudaErrorHostMemoryNotRegistered)
    return check_cuda(result, "unpinning host memory");
  cudaGetLastError();  // An earlier attempt to pin it again has failed.
}

// Unpinning can wait for the whole device. So dropping a handle does nothing, and the next set-up
// that pins memory first lets go of what has no handle any more.
MemoryPointer pinned(CudaContext& context, const MemoryPointer& memory) {
  Pins& pins = per_process<Pins>();
  const std::scoped_lock lock(pins.mutex);
  const CudaContext::Scope scope(context);
  std::erase_if(pins.by_address, [&](const auto& entry) {
    if (entry.first == memory->data() || !entry.second.handle.expired()) return false;
    unpin(*entry.second.memory);
    return true;
  });
  if (!pins.by_address.contains(memory->data())) pin(*memory);
  Pins::Entry& entry = pins.by_address[memory->data()];
  MemoryPointer handle = entry.handle.lock();
  if (!handle) handle = MemoryPointer(memory.get(), [](Memory* /*memory*/) {});
  entry = {memory, handle};
  return handle;
}

int numa_node_of(int ordinal) {
  std::array<char, 32> address{};
  check_cuda(cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal),
             "cudaDeviceGetPCIBusId");
  for (char& letter : address) letter = static_cast<char>(std::tolower(letter));
  std::ifstream file(fmt::format("/sys/bus/pci/devices/{}/numa_node", address.data()));
  int node = 0;
  return file >> node ? node : -1;
}

}  // namespace ub::detail
