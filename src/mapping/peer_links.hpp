#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/file_descriptor.hpp"

namespace ub::detail {

/// The sockets between a node's ranks, and the thread that watches them. They stay open after
/// set-up: a mapping outlives its exporter, so a closed socket is the only sign of a dead peer.
class PeerLinks {
 public:
  /// Called on the watching thread.
  class Listener {
   public:
    virtual ~Listener() = default;
    /// A bit for each rank whose socket has closed so far.
    virtual void on_ranks_gone(std::uint32_t ranks) = 0;
    virtual void on_notice(int rank, std::uint64_t topic, const std::string& text) = 0;
    /// About every 10 ms.
    virtual void on_tick() = 0;
  };

  static constexpr std::size_t max_notice_length = 400;

  explicit PeerLinks(std::vector<FileDescriptor> sockets);
  PeerLinks(const PeerLinks&) = delete;
  PeerLinks& operator=(const PeerLinks&) = delete;
  ~PeerLinks();

  /// Until the listener dies.
  void add_listener(const std::shared_ptr<Listener>& listener);

  /// Sends a text to the listeners of every peer that is still there. It never waits, and may
  /// outlive the links.
  using Announcer = std::function<void(std::string_view)>;
  [[nodiscard]] Announcer announcer(std::uint64_t topic) const;

  void send_descriptor(int peer, std::uint64_t topic, const FileDescriptor& descriptor) const;
  FileDescriptor receive_descriptor(int peer, std::uint64_t topic,
                                    std::chrono::milliseconds timeout);
  /// Closes what was sent for `topic` and never taken, now or when it arrives.
  void discard_descriptors(std::uint64_t topic);

 private:
  class Watcher;

  /// Shared with the thread, on which a listener may drop the last reference to these links.
  std::shared_ptr<Watcher> watcher_;
  std::thread thread_;
};

}  // namespace ub::detail
