#pragma once

// The fused call by packets: each rank pushes its whole input to every peer, and does the epilogue
// of every row for itself. With a sharded residual it pushes its rows of that too, behind the
// input, so there is still one exchange.

#include "collectives/kernel/cells.hpp"
#include "collectives/kernel/epilogue.hpp"
#include "collectives/kernel/spoil.hpp"

namespace ub::detail {

template <class Format, class Block>
class PacketRoute {
 public:
  UB_KERNEL PacketRoute(Block& block, const Call& call, Exchange<Block>& exchange)
      : block_(block), call_(call), exchange_(exchange) {}

  [[nodiscard]] UB_KERNEL std::uint32_t cells_from(int sender) const {
    const RowPlan& plan = call_.plan.rows;
    if (sender == call_.team.rank) return plan.blocks_per_row > 1 ? rows() * plan.strips : 0;
    const std::size_t residual_rows = is_sharded() ? call_.shares.of(sender).size() : 0;
    return cell_of(rows() + static_cast<std::uint32_t>(residual_rows), 0);
  }

  /// A thread sends what it will itself overwrite, so an output may be an input.
  template <int Depth, bool IsAligned>
  UB_KERNEL void send() {
    const Seat seat(block_, call_);
    const auto first_owned = static_cast<std::uint32_t>(call_.shares.of(call_.team.rank).begin);
    UB_NO_UNROLL
    for (std::uint32_t row = seat.first_slot + seat.row_in_block; row < rows();
         row += call_.plan.rows.slots) {
      const ResidualRow residual(call_, row);
      const bool sends_residual = is_sharded() && residual.is_here();
      UB_NO_UNROLL
      for (std::uint32_t strip = seat.begin; strip < seat.end; strip += Depth * seat.stride) {
        Piece inputs[Depth];
        Piece residuals[Depth];
        UB_UNROLL
        for (int d = 0; d < Depth; ++d) {
          const Spot spot = Seat::spot(strip + d * seat.stride, seat.end);
          inputs[d] = load_piece<IsAligned>(input_row(row), spot);
          residuals[d] =
              residual.load<Format, IsAligned>(call_.epilogue, sends_residual ? spot : Spot{});
        }
        if (!exchange_.ok()) return;
        UB_NO_UNROLL
        for (int step = 1; step < call_.team.size; ++step) {
          Cell* cells = exchange_.outbox(peer_of_step(call_.team, step));
          UB_UNROLL
          for (int d = 0; d < Depth; ++d) {
            const Spot spot = Seat::spot(strip + d * seat.stride, seat.end);
            send_piece(cells, row, spot, inputs[d]);
            if (sends_residual) send_piece(cells, rows() + row - first_owned, spot, residuals[d]);
          }
        }
      }
    }
  }

  /// After a failure the sums are NaN, and so is all that follows from them.
  template <class Unrolled, int Depth>
  UB_KERNEL void gather(const Row& row, const Spot (&spots)[Depth], Piece (&sums)[Depth],
                        Piece (&residuals)[Depth]) {
    constexpr int batch = Unrolled::batch;
    const Team& team = call_.team;
    const auto index = static_cast<std::uint32_t>(row.index);
    const Source residual = residual_source(index);
    Piece own[Depth];
    Values<Format> totals[Depth];
    UB_UNROLL
    for (int d = 0; d < Depth; ++d) {
      own[d] = load_piece<Unrolled::is_aligned>(input_row(index), spots[d]);
      totals[d] = decode_piece<Format>(negative_zeros<Format>());
    }
    UB_NO_UNROLL
    for (int first = 0; first < team.size && first < Unrolled::most_ranks; first += batch) {
      // This rank's own place in the batch is free for the residual.
      Source sources[batch];
      UB_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int rank = first + i;
        sources[i] = rank == team.rank ? residual : Source{rank < team.size ? rank : nobody, index};
      }
      Piece pieces[Depth][batch];
      receive(sources, spots, pieces);
      UB_UNROLL
      for (int d = 0; d < Depth; ++d) {
        UB_UNROLL
        for (int i = 0; i < batch; ++i) {
          const bool is_own = first + i == team.rank;
          if (is_own && residual.rank != nobody) residuals[d] = pieces[d][i];
          const Piece term = is_own ? Piece(own[d]) : Piece(pieces[d][i]);
          if (first + i < team.size) accumulate(totals[d], term);
        }
      }
    }
    if (!has_confirmed_) confirm_peers(exchange_);
    has_confirmed_ = true;
    UB_UNROLL
    for (int d = 0; d < Depth; ++d) {
      sums[d] = exchange_.ok() ? encode_piece(totals[d]) : piece_of<Format>(Format::nan);
    }
  }

  template <bool IsAligned, std::uint32_t Bytes>
  UB_KERNEL void put(int which, const Row& row, Spot spot, const Chunk<Bytes>& chunk) const {
    store_chunk<IsAligned>(call_.buffers[which] + row.index * call_.epilogue.pitches[which], spot,
                           chunk);
  }

  template <class Bits>
  UB_KERNEL void put_scale(const Row& row, std::uint32_t group, Bits bits) const {
    const std::size_t index = scale_index(call_.epilogue, row.index, group);
    store_any(call_.buffers[side::scales] + index * sizeof bits, sizeof bits, bits);
  }

 private:
  static constexpr int nobody = -1;
  static constexpr std::uint32_t vectors_in_piece = piece_bytes / packet_vector_bytes;

  /// A row of packets.
  struct Source {
    int rank;
    std::uint32_t row;
  };

  [[nodiscard]] UB_KERNEL bool is_sharded() const { return call_.epilogue.is_sharded; }
  [[nodiscard]] UB_KERNEL std::uint32_t rows() const {
    return static_cast<std::uint32_t>(call_.epilogue.rows);
  }
  [[nodiscard]] UB_KERNEL const std::byte* input_row(std::uint32_t row) const {
    return call_.input() + std::size_t{row} * call_.epilogue.pitches[side::input];
  }

  /// A vector takes two cells. A row's first cells come before its second ones, so that
  /// neighbouring lanes touch neighbouring cells.
  [[nodiscard]] UB_KERNEL std::uint32_t vectors() const {
    return divide_up(call_.epilogue.pitches[side::input], packet_vector_bytes);
  }
  [[nodiscard]] UB_KERNEL std::uint32_t cell_of(std::uint32_t row, std::uint32_t offset) const {
    return 2 * row * vectors() + offset / packet_vector_bytes;
  }

  [[nodiscard]] UB_KERNEL Source residual_source(std::uint32_t row) const {
    if (!is_sharded() || row >= rows()) return {nobody, 0};
    const auto each = static_cast<std::uint32_t>(call_.shares.each);
    const std::uint32_t extra = call_.shares.extra;
    const std::uint32_t owner = row < extra * (each + 1) ? row / (each + 1) : (row - extra) / each;
    if (static_cast<int>(owner) == call_.team.rank) return {nobody, 0};
    return {static_cast<int>(owner),
            rows() + row - static_cast<std::uint32_t>(call_.shares.of(owner).begin)};
  }

  UB_KERNEL void send_piece(Cell* cells, std::uint32_t row, Spot spot, const Piece& piece) const {
    UB_UNROLL
    for (std::uint32_t v = 0; v < vectors_in_piece; ++v) {
      if (v * packet_vector_bytes >= spot.bytes) break;
      UB_UNROLL
      for (std::uint32_t half = 0; half < 2; ++half) {
        const std::uint32_t* units = &piece.units[4 * v + 2 * half];
        store_cell(cells + cell_of(row, spot.offset) + v + half * vectors(),
                   pack(Word{units[1]} << 32 | units[0], exchange_.stamp()));
      }
    }
  }

  /// What nobody sends is zero.
  template <int Depth, int Batch>
  UB_KERNEL void receive(const Source (&sources)[Batch], const Spot (&spots)[Depth],
                         Piece (&pieces)[Depth][Batch]) {
    UB_UNROLL
    for (std::uint32_t v = 0; v < vectors_in_piece; ++v) {
      exchange_.await(Awaited::packets, [&] {
        // All loads come first, so that they are in flight together.
        Cell cells[Batch][2 * Depth];
        UB_UNROLL
        for (int i = 0; i < Batch; ++i) {
          UB_UNROLL
          for (int c = 0; c < 2 * Depth; ++c) {
            const Spot spot = spots[c / 2];
            cells[i][c] =
                sources[i].rank != nobody && v * packet_vector_bytes < spot.bytes
                    ? load_cell(exchange_.inbox(sources[i].rank) +
                                (cell_of(sources[i].row, spot.offset) + v + c % 2 * vectors()))
                    : pack(0, exchange_.stamp());
          }
        }
        unsigned missing = 0;
        UB_UNROLL
        for (int i = 0; i < Batch; ++i) {
          bool is_fresh = true;
          UB_UNROLL
          for (int c = 0; c < 2 * Depth; ++c) {
            is_fresh &= has_stamp(cells[i][c], exchange_.stamp());
            std::uint32_t* units = &pieces[c / 2][i].units[4 * v + c % 2 * 2];
            units[0] = static_cast<std::uint32_t>(cells[i][c].low);
            units[1] = static_cast<std::uint32_t>(cells[i][c].high);
          }
          if (!is_fresh) missing |= 1U << sources[i].rank;
        }
        return missing;
      });
    }
  }

  Block& block_;
  const Call& call_;
  Exchange<Block>& exchange_;
  bool has_confirmed_ = false;
};

template <class Format, class Unrolled, class Block>
UB_KERNEL void norm_by_packets(Block& block, const Call& call) {
  const bool is_aligned = Unrolled::is_aligned && call.epilogue.is_aligned;
  const Range rows{0, call.epilogue.rows};
  Exchange exchange(block, call);
  PacketRoute<Format, Block> route(block, call, exchange);
  exchange.open(0, [&](int sender) { return route.cells_from(sender); });
  if (is_aligned) {
    route.template send<Unrolled::depth, true>();
  } else {
    route.template send<1, false>();
  }
  clear_scale_padding(block, call);
  exchange.check_signatures();
  norm_rows<Format, Unrolled>(block, call, exchange, route, is_aligned, 0, rows);
  if (!exchange.all_ok()) spoil_rows(Seat(block, call), call, rows);
}

}  // namespace ub::detail
