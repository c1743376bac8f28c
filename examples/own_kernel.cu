// A cross-rank kernel of your own: an all-to-all in place, over a shared region. Each rank has a
// chunk for every rank, and ends with every rank's chunk for it.
// Here the ranks are threads.

#include <userbuffers/peers.hpp>
#include <userbuffers/userbuffers.hpp>

#include <future>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace {

constexpr int blocks = 4;
constexpr int threads = 256;
constexpr int chunk = blocks * threads;

// A block touches only what its counterparts on the other ranks touch, so their barrier is enough.
__global__ void all_to_all(const ub::Peers peers) {
  const unsigned mine = blockIdx.x * threads + threadIdx.x;
  int received[ub::Peers::max_ranks];
  if (!peers.barrier()) return;  // Every rank's input is ready.
  for (int peer = 0; peer < peers.world_size; ++peer) {
    received[peer] = peers.at<int>(peer)[peers.rank * chunk + mine];
  }
  if (!peers.barrier()) return;  // Every rank has read it.
  for (int peer = 0; peer < peers.world_size; ++peer) {
    peers.at<int>(peers.rank)[peer * chunk + mine] = received[peer];
  }
}

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

void run_rank(const ub::Bootstrap& bootstrap) {
  ub::UserBuffersManager manager(
      bootstrap, {.backend = ub::Backend::cuda, .device = ub::Device::local_rank()});
  check(cudaSetDevice(manager.device()));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  // Threads may share a GPU, and loading a kernel at its first launch would wait for a peer's.
  cudaFuncAttributes loaded{};
  check(cudaFuncGetAttributes(&loaded, all_to_all));

  const int count = manager.world_size() * chunk;
  const auto value = [&](int from, int to, int i) { return from * count + to * chunk + i; };
  std::vector<int> values(count);
  for (int i = 0; i < count; ++i) values[i] = value(manager.rank(), i / chunk, i % chunk);

  const ub::Region region = manager.allocate(count * sizeof(int), stream);
  check(cudaMemcpyAsync(region.data(), values.data(), region.size(), cudaMemcpyDefault, stream));
  const ub::SharedRegion shared = manager.share(region.data());
  const cudaLaunchConfig_t launch{blocks, threads, 0, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&launch, all_to_all, shared.peers()));
  manager.unshare(shared, stream);  // It waits for the stream, and throws if a barrier failed.

  check(cudaMemcpy(values.data(), region.data(), region.size(), cudaMemcpyDefault));
  for (int i = 0; i < count; ++i) {
    if (values[i] != value(i / chunk, manager.rank(), i % chunk)) throw std::runtime_error("wrong");
  }
}

}  // namespace

int main() {
  try {
    const std::vector<ub::Bootstrap> bootstraps = ub::thread_bootstraps(3);
    std::vector<std::future<void>> ranks(bootstraps.size());
    for (const ub::Bootstrap& bootstrap : bootstraps) {
      ranks[bootstrap.rank()] = std::async(std::launch::async, run_rank, bootstrap);
    }
    for (std::future<void>& rank : ranks) rank.get();
    std::cout << "the all-to-all is right on every rank\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
