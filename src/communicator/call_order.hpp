#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>

#include "device/driver.hpp"

namespace ub::detail {

/// Makes a communicator's calls run one at a time, whatever their streams: eager calls among
/// themselves, and the calls of each capture among themselves. Not thread-safe.
class CallOrder {
 public:
  explicit CallOrder(StreamDriver& streams) : streams_(streams) {}

  /// Calls `launch` between the two halves of the ordering, and gives the event after it. A capture
  /// keeps the result of `keep()` alive for as long as its graph.
  template <class Launch, class Keep>
  EventPointer enqueue(Stream stream, StreamState state, Launch launch, Keep keep) {
    std::shared_ptr<Capture> capture;
    if (state.mode == StreamState::Mode::capturing) capture = find_capture(stream, state, keep());
    Latest& latest = capture ? capture->latest : eager_;
    if (latest.event && (latest.stream != stream || latest.state != state)) {
      streams_.wait(stream, *latest.event);
    }
    launch();
    latest = {stream, state, streams_.record(stream, state)};
    return latest.event;
  }

  /// After the last eager call, if there has been one.
  [[nodiscard]] EventPointer last_event() const { return eager_.event; }

  [[nodiscard]] bool has_calls() const { return eager_.event && !eager_.event->done(); }
  [[nodiscard]] bool has_graphs() const {
    return !std::ranges::all_of(captures_, [](const auto& one) { return one.second.expired(); });
  }
  /// No call is queued, and no graph has one.
  [[nodiscard]] bool is_idle() const { return !has_calls() && !has_graphs(); }

 private:
  struct Latest {
    Stream stream;
    StreamState state;
    EventPointer event;
  };

  struct Capture {
    Latest latest;
    std::shared_ptr<void> kept;
  };

  std::shared_ptr<Capture> find_capture(Stream stream, StreamState state,
                                        std::shared_ptr<void> kept) {
    if (auto capture = captures_[state.id].lock()) return capture;
    std::erase_if(captures_, [](const auto& entry) { return entry.second.expired(); });
    auto capture = std::make_shared<Capture>(Capture{{}, std::move(kept)});
    streams_.keep_for_graph(stream, capture);
    captures_[state.id] = capture;
    return capture;
  }

  StreamDriver& streams_;
  Latest eager_;
  std::map<std::uint64_t, std::weak_ptr<Capture>> captures_;
};

}  // namespace ub::detail
