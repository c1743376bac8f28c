#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>

#include "device/driver.hpp"

namespace ub::detail {

/// Makes a communicator's calls run one at a time, whatever their streams: eager calls among
/// themselves, the calls of each capture among themselves, and on request replays among all of
/// these. Not thread-safe.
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
    if (capture && wants_replay_order_ && !capture->turn) begin_turn(*capture, stream);
    if (!capture && replays_) replays_->before_eager(stream);
    launch();
    latest = {stream, state, streams_.record(stream, state)};
    if (capture && capture->turn) capture->turn->extend(stream);
    if (!capture && replays_) replays_->after_eager(stream);
    return latest.event;
  }

  /// For the captures that follow. Eager calls pay nothing for it before the first of those.
  void order_replays() { wants_replay_order_ = true; }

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
    std::unique_ptr<ReplayOrder::Turn> turn{};
  };

  void begin_turn(Capture& capture, Stream stream) {
    if (!replays_) replays_ = streams_.order_replays(eager_.event);
    if (replays_) capture.turn = replays_->begin_turn(stream);
  }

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
  bool wants_replay_order_ = false;
  std::unique_ptr<ReplayOrder> replays_;
};

}  // namespace ub::detail
