#pragma once

#include <memory>
#include <utility>

#include "transport/fabric.hpp"

namespace ub::detail {

/// Two ports that share out the pipeline's channels, each on a thread of its own. Over TCP one core
/// is the limit of a large message, since the kernel copies it on the way in and on the way out.
class StripedPort final : public Port {
 public:
  /// The first has the FIFOs too, and with them every peer.
  StripedPort(std::shared_ptr<Port> first, std::shared_ptr<Port> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  [[nodiscard]] bool has_closed(int rank) const override { return first_->has_closed(rank); }
  [[nodiscard]] RankSet contacts() override { return first_->contacts(); }
  bool serve() noexcept override {
    const bool has_moved = first_->serve();
    return second_->serve() || has_moved;
  }
  void drain() noexcept override {
    first_->drain();
    second_->drain();
  }
  void stop() noexcept override {
    first_->stop();
    second_->stop();
  }

 private:
  std::shared_ptr<Port> first_;
  std::shared_ptr<Port> second_;
};

}  // namespace ub::detail
