#include "communicator/fifo_layout.hpp"

#include <algorithm>
#include <vector>

#include <userbuffers/point_to_point.hpp>

#include "collectives/long_lists.hpp"

namespace ub::detail {
namespace {

/// Every block exchanges a word with every peer in every call, which costs most across nodes.
constexpr int most_blocks_on_one_node = 32;
constexpr int most_blocks_across_nodes = 4;
/// For one FIFO's slots over all blocks, and for those to all ranks together.
constexpr std::size_t most_bytes_across_nodes = 512 << 10;
constexpr std::size_t most_bytes_to_all_ranks = 8 << 20;

std::uint32_t slot_bytes_within(std::size_t bytes, int blocks) {
  const auto cuts = static_cast<std::uint32_t>(bytes / (cut_bytes * ring_slots * blocks));
  return std::max<std::uint32_t>(cuts * cut_bytes, 2 * slot_overhead_bytes);
}

}  // namespace

/// One peer writes both, in a cache line of their own.
struct alignas(64) FifoLayout::Counts {
  Word posted;
  Word consumed;
};

/// The start of a FifoMemory's `memory`. The states and the ends follow.
struct FifoLayout::Tables {
  alignas(128) RunningBlocks running;
  alignas(128) std::byte
      long_lists[max_open_transfers * sizeof(Message) + max_fifo_ends * sizeof(MessagesOfEnd)];
  alignas(128) std::byte ranks[2 * max_world_ranks];
};
static_assert(max_fifo_ends <= max_open_transfers, "an all-to-all has a message for each end");

FifoLayout::FifoLayout(const Planner& planner, const Nodes& nodes)
    : nodes_(nodes),
      near_(static_cast<int>(nodes.near().size())),
      blocks_(std::min(planner.max_blocks,
                       nodes.are_several() ? most_blocks_across_nodes : most_blocks_on_one_node)),
      own_slot_bytes_(slot_bytes_within(planner.sizing.fifo_bytes, blocks_)),
      staging_slot_bytes_(slot_bytes_within(
          std::clamp(planner.sizing.fifo_bytes, planner.section_fill(), planner.section_bytes()),
          blocks_)),
      far_slot_bytes_(
          slot_bytes_within(std::min({2 * planner.sizing.fifo_bytes, most_bytes_across_nodes,
                                      most_bytes_to_all_ranks / nodes.world_size()}),
                            blocks_)) {}

std::uint32_t FifoLayout::slot_bytes(int set) const {
  return uses_staging(set) ? staging_slot_bytes_ : own_slot_bytes_;
}

std::size_t FifoLayout::slots_offset() const {
  return round_up(sizeof(Counts) * near_ * sets * blocks_, cut_bytes);
}

std::size_t FifoLayout::bytes() const {
  return slots_offset() + near_ * ring_bytes(transfers) * (uses_staging(collectives) ? 1 : 2);
}

FifoEnd FifoLayout::near_end(const Team& team, std::size_t offset, int set, int block,
                             int end) const {
  const auto part_of = [&](int rank) {
    return reinterpret_cast<std::byte*>(team.controls[rank]) + offset;
  };
  const auto counts = [&](int owner, int writer) {
    return reinterpret_cast<Counts*>(part_of(owner)) + ((set * blocks_ + block) * near_ + writer);
  };
  const int peer = peer_at(end);
  const int sender = is_sending(end) ? team.rank : peer;
  const int receiver = is_sending(end) ? peer : team.rank;
  std::byte* rings = uses_staging(set)
                         ? team.section(receiver, sender)
                         : part_of(receiver) + slots_offset() +
                               ((set == transfers ? 0 : near_) + sender) * ring_bytes(set);
  Word* posted = &counts(receiver, sender)->posted;
  Word* consumed = &counts(sender, receiver)->consumed;
  return {rings + ring_bytes(set) / blocks_ * block,
          is_sending(end) ? posted : consumed,
          is_sending(end) ? consumed : posted,
          nullptr,
          slot_bytes(set),
          0,
          {}};
}

FifoEnd FifoLayout::far_end(const Rings& rings, int set, int block, int end) const {
  const int channel = set * blocks_ + block;
  const int link = peer_at(end) - near_;
  Doorbell& doorbell = rings.doorbell(channel);
  std::byte* first_flag = rings.end_of(is_sending(end) ? Rings::out : Rings::in, channel, link, 0);
  return {first_flag + sizeof(Word) - rings.slot_bytes,
          is_sending(end) ? &doorbell.posted[link] : &doorbell.consumed[link],
          is_sending(end) ? &doorbell.credited[link] : &doorbell.received[link],
          is_sending(end) ? &doorbell.sizes[0][link] : nullptr,
          rings.slot_bytes,
          0,
          {}};
}

void FifoLayout::clear(MemoryDriver& driver, const FifoMemory& fifos, const Team& team,
                       std::size_t offset, const Rings* far_rings) const {
  std::vector<FifoEnd> ends;
  for (int set = 0; set < sets; ++set) {
    for (int block = 0; block < blocks_; ++block) {
      for (int end = 0; end < 2 * nodes_.world_size(); ++end) {
        ends.push_back(far_rings == nullptr || peer_at(end) < near_
                           ? near_end(team, offset, set, block, end)
                           : far_end(*far_rings, set, block, end));
      }
    }
  }
  driver.fill(reinterpret_cast<std::byte*>(team.shared) + offset, 0, slots_offset());
  driver.fill(fifos.running, 0, sizeof(RunningBlocks));
  driver.write(fifos.for_collectives.ends, std::as_bytes(std::span(ends)));
}

FifoMemory FifoLayout::allocate(MemoryDriver& driver) const {
  const int ranks = nodes_.world_size();
  const std::size_t end_count = std::size_t{2} * sets * blocks_ * ranks;
  const std::size_t state_count = 2 * ranks <= few_fifo_ends ? 0 : end_count;
  const std::size_t bytes =
      sizeof(Tables) + state_count * sizeof(EndState) + end_count * sizeof(FifoEnd);
  MemoryPointer memory = driver.create_table(bytes);
  driver.fill(memory->data(), 0, bytes);
  auto* tables = reinterpret_cast<Tables*>(memory->data());
  auto* states = reinterpret_cast<EndState*>(tables + 1);
  auto* stored = reinterpret_cast<FifoEnd*>(states + state_count);

  FifoSet common{nullptr, nullptr, ranks, 0, {}, {}};
  std::vector<std::uint8_t> rank_at(ranks);
  std::vector<std::uint8_t> local_index_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    local_index_of[rank] = static_cast<std::uint8_t>(nodes_.local_index_of(rank));
    rank_at[local_index_of[rank]] = static_cast<std::uint8_t>(rank);
  }
  LongLists lists(tables->ranks);
  lists.fill(common.rank_at, rank_at);
  lists.fill(common.local_index_of, local_index_of);
  if (!lists.bytes().empty()) driver.write(lists.place(), lists.bytes());

  const auto set_of = [&](int set) {
    const std::uint32_t least_slot =
        nodes_.are_several() ? std::min(slot_bytes(set), far_slot_bytes_) : slot_bytes(set);
    FifoSet fifos = common;
    fifos.ends = stored + end_count / sets * set;
    if (state_count != 0) fifos.states = states + state_count / sets * set;
    fifos.least_chunk_bytes = least_slot - slot_overhead_bytes;
    return fifos;
  };
  return {blocks_,          set_of(collectives), set_of(transfers),
          &tables->running, tables->long_lists,  std::move(memory)};
}

}  // namespace ub::detail
