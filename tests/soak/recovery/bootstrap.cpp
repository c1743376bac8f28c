#include <algorithm>
#include <thread>

#include "base/fail.hpp"
#include "soak/recovery/board.hpp"

namespace ub::soak {
namespace {

using namespace std::chrono_literals;

struct RoundGather {
  Board* board;
  Order order;
  int rank;
  int ranks;
  std::chrono::milliseconds timeout_for_stopped;

  [[nodiscard]] Seat& seat_of(int one) const { return board->seats[order.seats[one]]; }

  void check_round() const {
    if (board->round != order.round) detail::fail(ErrorCode::aborted, "its round is over");
  }

  void await(int peer, std::uint64_t number, std::chrono::milliseconds timeout) const {
    const Seat& seat = seat_of(peer);
    for (const auto start = Clock::now();;) {
      // Read first, since a peer may gather and then leave.
      const bool has_ended = seat.has_ended;
      const bool is_done = seat.report.is_done;
      const auto waited = Clock::now() - start;
      if (seat.report.gathers > number) return;
      check_round();
      if (has_ended) throw Error(ErrorCode::peer_lost, fmt::format("rank {} has died", peer), peer);
      if (is_done) throw Error(ErrorCode::aborted, fmt::format("rank {} has given up", peer), peer);
      if (waited > (seat.is_stopped ? timeout_for_stopped : timeout))
        throw Error(ErrorCode::timeout, fmt::format("rank {} timed out", peer), peer);
      std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 8, 20us, 2ms));
    }
  }

  void operator()(std::span<const std::byte> mine, std::span<std::byte> all,
                  std::chrono::milliseconds timeout) const {
    Report& own = seat_of(rank).report;
    const std::uint64_t number = own.gathers;
    if (mine.size() > sizeof(own.gathered[0])) throw std::length_error("too much to gather");
    std::ranges::copy(mine, own.gathered[number % 2].begin());
    ++own.gathers;
    for (int peer = 0; peer < ranks; ++peer) {
      await(peer, number, timeout);
      std::copy_n(seat_of(peer).report.gathered[number % 2].begin(), mine.size(),
                  &all[peer * mine.size()]);
    }
    check_round();  // A process that was stopped meanwhile has read a later round's bytes.
  }
};

}  // namespace

Bootstrap bootstrap_for(Board& board, const Order& order, int rank, int ranks,
                        std::chrono::milliseconds timeout_for_stopped) {
  return callback_bootstrap(rank, ranks,
                            RoundGather{&board, order, rank, ranks, timeout_for_stopped});
}

}  // namespace ub::soak
