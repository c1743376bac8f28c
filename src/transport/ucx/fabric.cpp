#include "transport/fabric.hpp"

#include <thread>

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/stopwatch.hpp"
#include "transport/ucx/process_limits.hpp"
#include "transport/ucx/progress.hpp"
#include "transport/ucx/striped_port.hpp"

namespace ub::detail {
namespace {

using namespace std::chrono_literals;

/// Polls until `awaited` names no rank. UCX tells only a sender that its peer has died, and over
/// shared memory only late, so this asks the notices too.
void await_all(const Group& group, UcxNotices& notices,
               const std::function<std::optional<int>()>& awaited) {
  const auto limit = std::min<std::chrono::milliseconds>(group.step_timeout(), 30s);
  Stopwatch stopwatch;
  while (const auto rank = awaited()) {
    if (notices.is_gone(group.world_rank(*rank)) && awaited() == rank) {
      throw Error(ErrorCode::peer_lost, fmt::format("rank {} has died or left", *rank), rank);
    }
    if (stopwatch.elapsed() > limit) {
      fail(ErrorCode::timeout,
           "rank {} did not answer over UCX within {}; UCX_NET_DEVICES must name a network that "
           "joins the nodes{}",
           *rank, format_duration(limit), describe_tight_limits());
    }
    std::this_thread::sleep_for(
        std::clamp<std::chrono::nanoseconds>(stopwatch.elapsed() / 16, 50us, 20ms));
  }
}

class UcxFabric final : public Fabric {
 public:
  UcxFabric(Group& group, Nodes nodes) : nodes_(std::move(nodes)) {
    const auto addresses = group.gather_bytes("starting UCX", [&] {
      check_descriptors_for_context();
      if (!ucx_library()) {
        fail(ErrorCode::unsupported, "the ranks are on several nodes ({}), which needs UCX: {}",
             nodes_.describe(), ucx_library().failure());
      }
      context_ = make_ucx_context();
      notices_ = std::make_shared<UcxNotices>(context_, nodes_);
      return notices_->address();
    });
    const auto processes = group.gather("naming its process", ProcessWatch::own_name);
    group.agree("connecting to the other nodes", [&] { notices_->connect(addresses, processes); });
  }
  UcxFabric(const UcxFabric&) = delete;
  UcxFabric& operator=(const UcxFabric&) = delete;

  ~UcxFabric() override {
    // The thread goes last, so that it is the one to end UCX.
    context_.reset();
    notices_.reset();
    if (thread_) thread_->close();
  }

  void shake_hands(Group& group) {
    group.agree("shaking hands with the other nodes", [&] {
      thread_ = ProgressThread::start(notices_);
      notices_->shake_hands();
      await_all(group, *notices_, [&] { return notices_->first_unheard(); });
      transports_ = notices_->transports();
    });
  }

  std::shared_ptr<Port> open_port(Group& group, const Nodes& nodes, const PortMemory& memory,
                                  Server server) override {
    // A caller that serves its own port has no core to spare. Nor is a further worker worth its
    // descriptors where a rank has many links, and so few channels.
    constexpr int least_striped_channels = 3;
    if (server == Server::caller || memory.of(Purpose::pipeline).channels < least_striped_channels)
      return open_stripe(group, nodes, memory, server, {});
    const auto first = open_stripe(group, nodes, memory, server, {0, 2});
    try {
      return std::make_shared<StripedPort>(first,
                                           open_stripe(group, nodes, memory, server, {1, 2}));
    } catch (...) {
      first->stop();
      throw;
    }
  }

  [[nodiscard]] std::string describe() const override {
    return fmt::format("{}, over {}", describe_ucx(), transports_);
  }

  void send(std::optional<int> rank, const Notice& notice) override {
    notices_->send(rank, notice);
  }
  News take_news() override { return notices_->take_news(); }

 private:
  std::shared_ptr<Port> open_stripe(Group& group, const Nodes& nodes, const PortMemory& memory,
                                    Server server, Stripe stripe) {
    std::shared_ptr<UcxPort> port;
    const auto addresses = group.gather_bytes("registering its network scratch", [&] {
      port = std::make_shared<UcxPort>(context_, nodes, memory, server, stripe);
      return port->address();
    });
    group.agree("connecting to its counterparts", [&] { port->connect(addresses); });
    std::shared_ptr<Port> handle;
    try {
      group.agree("reaching its counterparts", [&] {
        handle = thread_->adopt(port);
        await_all(group, *notices_, [&] { return port->first_unready(); });
      });
    } catch (...) {
      port->stop();  // The next attempt may use the same memory.
      throw;
    }
    return handle;
  }

  Nodes nodes_;
  UcxContext context_;
  std::shared_ptr<UcxNotices> notices_;
  std::shared_ptr<ProgressThread> thread_;
  std::string transports_;
};

}  // namespace

std::shared_ptr<Fabric> open_ucx(Group& group, const Nodes& nodes) {
  auto fabric = std::make_shared<UcxFabric>(group, nodes);
  fabric->shake_hands(group);
  return fabric;
}

}  // namespace ub::detail
