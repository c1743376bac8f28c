#pragma once

// What a call within a node costs between separate GPUs. It follows from an algorithm's bytes and
// exchanges, never from timings on one GPU.

#include "protocol/kernel.hpp"

namespace ub::detail {

/// Headers and flags are left out.
struct Traffic {
  std::size_t bytes = 0;  ///< Over the busiest rank's link, in its busier direction.
  int trips = 0;          ///< One-way, one after another.
};

/// A two-shot call has a trip for its headers and one for its closing flags. In between, a load
/// from a peer takes two. So does a store, since a flag may leave only once the store is
/// acknowledged. Staged buffers change the order of these trips, and not their number.
inline constexpr int trips_to_move_once = 4;
inline constexpr int trips_to_move_twice = 6;

/// NVLink, at 450 GB/s, carries a third of a MiB in the 0.8 microseconds of a trip.
inline constexpr std::size_t nvlink_trip_bytes = divide_up<std::size_t>(1 << 20, 3);
/// Through host memory, a trip is a store and then a load across PCIe, or some 2 microseconds. In
/// that time PCIe 4 carries 48 KiB. Packets get only half of a link's rate, since their polls share
/// it.
inline constexpr std::size_t pinned_trip_bytes = 24 << 10;

struct Estimate {
  Algorithm kind;
  Traffic traffic;
  std::size_t packet_bytes = 0;  ///< The most payload that a rank sends any one peer as packets.
  /// A thread takes its packets one after another, so fewer blocks cannot keep up with a link.
  std::size_t blocks = 0;
  /// To spare the links, every rank does arithmetic that another algorithm divides among them.
  bool repeats_arithmetic = false;
  std::size_t section_bytes = 0;  ///< What a section of the staging area must hold at once.

  /// `payload` is that of the traffic. A packet is half payload and half stamps.
  static Estimate by_packets(Traffic payload, std::size_t packet_bytes) {
    constexpr std::size_t most_packets_per_thread = 4;
    return {Algorithm::packet,
            {payload.bytes * (sizeof(Packet) / sizeof(Word)), payload.trips},
            packet_bytes,
            divide_up(packet_bytes, cuda_many_threads * most_packets_per_thread * sizeof(Word))};
  }
  static Estimate in_two_shots(Traffic traffic) { return {Algorithm::two_shot, traffic}; }

  /// As bytes, over a link that carries `trip_bytes` in the time of a trip.
  [[nodiscard]] std::size_t cost(std::size_t trip_bytes = nvlink_trip_bytes) const {
    return traffic.bytes + traffic.trips * trip_bytes;
  }
};

}  // namespace ub::detail
