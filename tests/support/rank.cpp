#include "support/rank.hpp"

#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "base/identity.hpp"
#include "communicator/communicator_core.hpp"
#include "manager/access.hpp"
#include "memory/free_space.hpp"
#include "support/gpu.hpp"

namespace ub::test {

using namespace std::chrono_literals;

/// Kept from test to test: making or freeing these on a GPU can wait for a peer's kernel.
struct Rank::Resources {
  gpu::Context green_context{};
  std::map<int, Stream> streams;
  detail::FreeSpace arena;
};

Rank::Rank(const World& world, int index, std::function<Bootstrap()> make_bootstrap)
    : world_(world),
      layout_(world.spans_nodes() ? Layout(world.nodes) : one_node(world.size)),
      index_(index),
      make_bootstrap_(std::move(make_bootstrap)),
      for_barriers_(bootstrap()) {
  if (on_gpu()) take_resources();
}

void Rank::take_resources() {
  gpu::select(index_ % gpu::count());
  static std::mutex mutex;
  static std::map<std::pair<int, unsigned>, Resources> kept;
  const std::scoped_lock lock(mutex);
  resources_ = &kept[{index_, world_.green_multiprocessors}];
  if (world_.green_multiprocessors != 0) {
    if (resources_->green_context == gpu::Context{})
      resources_->green_context = gpu::make_green_context(world_.green_multiprocessors);
    gpu::make_current(resources_->green_context);
  }
  if (resources_->streams.empty()) {
    constexpr std::size_t arena_bytes = 128 << 20;
    resources_->arena.add(
        {reinterpret_cast<std::uintptr_t>(gpu::allocate(arena_bytes)), arena_bytes},
        detail::FreeSpace::anyone);
    resources_->streams[0] = gpu::make_stream();
    if (index_ < 8) resources_->streams[1] = gpu::make_stream();
  }
}

Rank Rank::in_green_context(unsigned multiprocessors) const {
  Rank green = *this;
  green.world_.green_multiprocessors = multiprocessors;
  green.take_resources();
  return green;
}

Rank Rank::within(const std::vector<int>& members) const {
  Rank member = *this;
  member.index_ = static_cast<int>(std::ranges::find(members, index_) - members.begin());
  member.layout_.clear();
  std::string nodes;  // A group's come in the order of their first members.
  for (const int rank : members) {
    if (nodes.find(layout_[rank]) == std::string::npos) nodes += layout_[rank];
    member.layout_ += static_cast<char>('a' + nodes.find(layout_[rank]));
  }
  return member;
}

bool Rank::are_processes() const {
  const std::uint64_t own = detail::process_identity();
  std::vector<std::uint64_t> all(size());
  bootstrap().all_gather()(std::as_bytes(std::span(&own, 1)),
                           std::as_writable_bytes(std::span(all)), 30s);
  return all[0] != all[1];
}

void Rank::barrier() const {
  const Bytes mine(1);
  Bytes all(size());
  for_barriers_.all_gather()(mine, all, 60s);
}

ManagerOptions Rank::options(std::size_t heap_size) const {
  ManagerOptions options{.backend = world_.backend,
                         .device = Device::local_rank(),
                         .heap_size = heap_size,
                         .timeout = 30s};
  options.mapping = world_.mapping;
  if (world_.spans_nodes()) options.node_id = std::string(1, world_.nodes[index_]);
  return options;
}

UserBuffersManager Rank::manager(std::size_t heap_size) const {
  return UserBuffersManager(bootstrap(), options(heap_size));
}

detail::Sizing Rank::cramped_sizing() const {
  detail::Sizing sizing =
      detail::default_sizing(world_.backend, size(), world_.mapping == Mapping::pinned);
  sizing.packet_capacity = 16 << 10;
  sizing.packet_limit = 10 << 10;
  sizing.staging_bytes = 32 << 10;
  sizing.row_sharing_gain = 0;
  sizing.has_links = true;
  sizing.chunk_bytes = 8 << 10;
  sizing.channel_bytes = 1 << 10;
  sizing.fifo_bytes = 12 << 10;
  sizing.host_blocks = 3;
  sizing.host_threads = size() <= 4 ? 3 : 2;
  return sizing;
}

Stream Rank::stream(int number) const {
  return on_gpu() ? resources_->streams.at(number) : Stream();
}

std::shared_ptr<void> Rank::ordinary(std::size_t bytes) const {
  bytes = detail::round_up<std::size_t>(bytes + 1, 256);
  if (!on_gpu()) {
    constexpr std::align_val_t alignment{256};
    return {operator new(bytes, alignment), [](void* data) { operator delete(data, alignment); }};
  }
  const auto extent = resources_->arena.take(bytes, 256, detail::FreeSpace::anyone);
  if (!extent) throw std::bad_alloc();
  return {reinterpret_cast<void*>(extent->address),
          [arena = &resources_->arena, taken = *extent](void* /*data*/) {
            arena->add(taken, detail::FreeSpace::anyone);
          }};
}

void Rank::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  if (on_gpu()) {
    gpu::synchronize(stream());
    gpu::copy(to, from, bytes, stream());
    gpu::synchronize(stream());
  } else {
    std::memcpy(to, from, bytes);
  }
}

void Rank::upload(void* to, const Bytes& from) const { copy(to, from.data(), from.size()); }

Bytes Rank::download(const void* from, std::size_t bytes) const {
  Bytes data(bytes);
  copy(data.data(), from, bytes);
  return data;
}

void Rank::delay(std::chrono::milliseconds time, int stream_number) const {
  if (on_gpu()) {
    gpu::spin(stream(stream_number), time);
  } else {
    std::this_thread::sleep_for(time);
  }
}

Communicator sized_communicator(UserBuffersManager& manager, const detail::Sizing& sizing,
                                const CommunicatorOptions& options) {
  using detail::Access;
  return Access::wrap<Communicator>(
      detail::make_communicator(Access::core(manager), options, sizing));
}

}  // namespace ub::test
