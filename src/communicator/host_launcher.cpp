#include <cstring>
#include <deque>

#include "bootstrap/threads.hpp"
#include "communicator/launcher.hpp"
#include "protocol/block/host_block.hpp"
#include "transport/fabric.hpp"

namespace ub::detail {
namespace {

class HostLauncher final : public Launcher {
 public:
  explicit HostLauncher(int threads) : threads_(threads) {}

  void launch(const Call& call, const Launch& launch, Port* port, Stream /*stream*/) override {
    const Internode* internode = launch.internode ? &*launch.internode : nullptr;
    on_every_thread(call, [&](const HostBlock& block) {
      launch.kernel.run_on_host(block, call, launch.key, internode, port);
    });
    if (port != nullptr) port->drain();
  }

  void add(Word* word, Word value, Stream /*stream*/) override { add_locally(word, value); }

  void store(void* to, std::span<const std::byte> words, Stream /*stream*/) override {
    std::memcpy(to, words.data(), words.size());
  }

 private:
  template <class Run>
  void on_every_thread(const Call& call, Run run) {
    const int rank = call.team.rank;
    if (call.plan.grid == 1 && threads_ == 1) return run({only_block_, 0, 0, 1, rank});
    std::deque<HostBlockState> blocks;
    for (int index = 0; index < call.plan.grid; ++index) blocks.emplace_back(threads_);
    run_together(blocks.size() * threads_, [&](std::size_t number) {
      const auto index = static_cast<int>(number) / threads_;
      run({blocks[index], index, static_cast<int>(number) % threads_, threads_, rank});
    });
  }

  int threads_;
  HostBlockState only_block_;
};

}  // namespace

std::unique_ptr<Launcher> host_launcher(int threads_per_block) {
  return std::make_unique<HostLauncher>(threads_per_block);
}

}  // namespace ub::detail
