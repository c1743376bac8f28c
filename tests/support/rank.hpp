#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>

#include <userbuffers/userbuffers.hpp>

#include "communicator/choice.hpp"
#include "support/reference.hpp"
#include "support/world.hpp"

namespace ub::test {

/// One rank of a test, whether it is a thread or a process, with memory and streams on its backend.
class Rank {
 public:
  Rank(const World& world, int index, std::function<Bootstrap()> make_bootstrap);

  /// This rank with the streams of a green context, which becomes the thread's current one.
  [[nodiscard]] Rank in_green_context(unsigned multiprocessors) const;
  /// This rank as a member of a sub-group, for the trials of that group's calls.
  [[nodiscard]] Rank within(const std::vector<int>& members) const;

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return static_cast<int>(layout_.size()); }
  [[nodiscard]] bool is_last() const { return index_ == size() - 1; }
  [[nodiscard]] bool on_gpu() const { return world_.backend == Backend::cuda; }
  /// In its node, so that it has no need to stage.
  [[nodiscard]] bool is_alone() const {
    return std::ranges::count(layout(), layout()[index_]) == 1;
  }
  [[nodiscard]] const World& world() const { return world_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// A new one each time.
  [[nodiscard]] Bootstrap bootstrap() const { return make_bootstrap_(); }
  void barrier() const;
  /// Collective. Whether the ranks are processes, and not threads.
  [[nodiscard]] bool are_processes() const;

  [[nodiscard]] ManagerOptions options(std::size_t heap_size = 8 << 20) const;
  [[nodiscard]] UserBuffersManager manager(std::size_t heap_size = 8 << 20) const;

  /// Small scratch, and on the host several blocks of several threads, to reach the rare paths.
  [[nodiscard]] detail::Sizing cramped_sizing() const;

  /// Stream 0 or 1.
  [[nodiscard]] Stream stream(int number = 0) const;
  /// Memory from outside any heap.
  [[nodiscard]] std::shared_ptr<void> ordinary(std::size_t bytes) const;

  /// These wait for stream 0, before and after.
  void upload(void* to, const Bytes& from) const;
  [[nodiscard]] Bytes download(const void* from, std::size_t bytes) const;

  /// Holds up the work that follows on a stream, or on the host this thread.
  void delay(std::chrono::milliseconds time, int stream_number = 0) const;

 private:
  struct Resources;

  void take_resources();
  void copy(void* to, const void* from, std::size_t bytes) const;

  World world_;
  Layout layout_;
  int index_;
  std::function<Bootstrap()> make_bootstrap_;
  Bootstrap for_barriers_;
  Resources* resources_ = nullptr;
};

Communicator sized_communicator(UserBuffersManager& manager, const detail::Sizing& sizing,
                                const CommunicatorOptions& options = {});

}  // namespace ub::test
