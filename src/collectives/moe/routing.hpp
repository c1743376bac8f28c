#pragma once

// What all algorithms do alike: find a token's ranks, mark unused rows, add a token's rows, and
// check that all ranks combine the same dispatch.

#include "collectives/moe/parameters.hpp"
#include "protocol/exchange.hpp"
#include "protocol/numeric/fragments.hpp"

namespace ub::detail {

/// The bad arguments that only a kernel can see. Each is the first word of a fault's details.
enum class ExpertFault : Word {
  unknown_expert,  ///< The token and the id follow.
  foreign_routing,
};

/// For errors, the upper half of a combine's `field::extra` holds the number of its dispatch.
inline constexpr int dispatch_shift = 32;

UB_DEVICE_OUT_OF_LINE void reject(const Call& call, Word sequence, ExpertFault fault,
                                  Word token = 0, Word id = 0) {
  const Word details[field::signature]{static_cast<Word>(fault), token, id};
  give_up_over(call.team, sequence, ErrorCode::invalid_argument, call.team.rank, call.header,
               details);
}

/// In a mask of target ranks: the token has an id that is no expert's.
inline constexpr std::uint32_t unroutable = 1U << 31;
static_assert(ranks_per_mask < 32);

/// The ranks that have a token's experts, as far as its ids from `first` on and `step` apart tell.
/// The mask covers those from `lowest` on.
UB_DEVICE std::uint32_t targets_of(const DispatchCall& call, std::uint32_t token,
                                   std::uint32_t first, std::uint32_t step, int lowest = 0) {
  std::uint32_t targets = 0;
  UB_NO_UNROLL
  for (std::uint32_t k = first; k < call.top_k; k += step) {
    const auto id = static_cast<Word>(call.id_of(token, k));
    if (id == ~Word{0}) continue;  // It is -1.
    if (id >= call.experts) {
      targets |= unroutable;
      continue;
    }
    const std::uint32_t place = call.owners.owner_of(static_cast<std::uint32_t>(id)) - lowest;
    if (place < ranks_per_mask) targets |= 1U << place;
  }
  return targets;
}

/// By all lanes of a worker. A token that this rank does not have goes nowhere.
UB_DEVICE std::uint32_t route(const DispatchCall& call, std::uint32_t token) {
  return token < call.tokens ? or_over_lanes(targets_of(call, token, own_lane(), worker_lanes)) : 0;
}

UB_DEVICE_OUT_OF_LINE void reject_token(const DispatchCall& call, Word sequence,
                                        std::uint32_t token) {
  std::uint32_t k = 0;
  while (k + 1 < call.top_k && (targets_of(call, token, k, call.top_k) & unroutable) == 0) ++k;
  reject(call, sequence, ExpertFault::unknown_expert, token, call.id_of(token, k));
}

/// Ids of -1 keep the experts' kernels from a row. This is thread `thread` of `threads`.
UB_DEVICE void clear_ids(std::byte* ids, std::uint32_t bytes, std::uint32_t thread,
                         std::uint32_t threads) {
  UB_NO_UNROLL
  for (std::size_t at = thread * sizeof(std::int32_t); at < bytes;
       at += threads * sizeof(std::int32_t))
    store_whole<std::int32_t>(ids + at, -1);
}

/// Marks the row of a rank's token as unused.
UB_DEVICE void clear_row(const DispatchCall& call, int rank, std::uint32_t token) {
  const DispatchCall::Column& ids = call.columns[0];
  call.is_filled(rank, token) = 0;
  clear_ids(ids.output + call.row_of(rank, token) * ids.bytes, ids.bytes, 0, 1);
}

/// Within a node, a block that fails may not know which rows are its own, so it takes them all.
template <class Block>
UB_DEVICE void poison_ids(const Block& block, const DispatchCall& call) {
  const DispatchCall::Column& ids = call.columns[0];
  fill_with_poison(ids.output, call.row_of(call.team.size, 0) * ids.bytes, ~Word{0}, block.thread(),
                   block.threads());
}

template <class Block>
UB_DEVICE void poison_combined(const Block& block, const ExpertCall& call) {
  poison_range(block, call, call.output(), {0, std::size_t{call.tokens} * call.record_bytes});
}

/// The sum of `load(rank)` over a token's targets, in rank order. Zeros where it has none.
/// `mask_with(rank)` gives the token's mask that covers a rank.
template <class Format, int MostRanks, class MaskWith, class Load>
UB_DEVICE Fragment sum_over_targets(MaskWith mask_with, int ranks, Load load) {
  constexpr int batch = is_cuda ? least(MostRanks, 8) : 1;  // Their loads are in flight together.
  static_assert(ranks_per_mask % batch == 0);
  Values<Format> totals = decode_fragment<Format>(negative_zeros<Format>());
  std::uint32_t any = 0;
  UB_NO_UNROLL
  for (int first = 0; first < ranks; first += batch) {
    const std::uint32_t present =
        mask_with(first) >> first % ranks_per_mask & ((1U << least(ranks - first, batch)) - 1);
    any |= present;
    Fragment fragments[batch];
    UB_UNROLL
    for (int i = 0; i < batch; ++i) {
      if ((present >> i & 1) != 0) fragments[i] = load(first + i);
    }
    UB_UNROLL
    for (int i = 0; i < batch; ++i) {
      if ((present >> i & 1) != 0) accumulate(totals, fragments[i]);
    }
  }
  return any != 0 ? encode_fragment(totals) : Fragment{};
}

/// Within a node, a dispatch's note is the rank's number of tokens. This runs `task(rank, tokens)`
/// for each rank, and block 0 starts the routing with them.
template <class Block, class Task>
UB_DEVICE void learn_tokens(const Block& block, const DispatchCall& call, Exchange<Block>& exchange,
                            Task task) {
  block.spread(role::state, call.team.size, [&](int rank) {
    Word note[1]{call.tokens};
    if (rank != call.team.rank && !exchange.await_header(rank, field::note, note)) return;
    const auto tokens = static_cast<std::uint32_t>(least<Word>(note[0], call.capacity));
    task(rank, tokens);
    if (block.index() != 0) return;
    call.routing->tokens_of()[rank] = tokens;
    if (rank != 0) return;
    call.routing->identity = call.identity;
    call.routing->dispatch = exchange.sequence();
  });
}

[[nodiscard]] UB_DEVICE bool has_own_routing(const ExpertCall& call, int rank) {
  const Word first = load_relaxed(&call.team.own->first_since_recovery);
  return call.routing->identity == call.identity && call.routing->dispatch >= first &&
         call.routing->tokens_of()[rank] == call.tokens;
}

/// Within a node, a combine's note is the number of its dispatch. A routing that is of none gets a
/// note that matches no peer's, so that no peer adds its rows. It fails all ranks before the note
/// leaves, or they would blame that number.
template <class Block>
UB_DEVICE Word note_of_combine(Block& block, const ExpertCall& call,
                               const Exchange<Block>& exchange) {
  const Word dispatch = call.routing->dispatch;
  if (has_own_routing(call, call.team.rank)) [[likely]]
    return dispatch;
  block.sync();  // For the sequence number.
  block.spread(
      0, 1, [&](int /*task*/) { reject(call, exchange.sequence(), ExpertFault::foreign_routing); });
  return ~Word{0};
}

/// The block knows the verdict only once `all_ok` has followed.
template <class Block>
UB_DEVICE void agree_on_dispatch(const Block& block, const ExpertCall& call,
                                 Exchange<Block>& exchange) {
  block.spread(role::state, call.team.size, [&](int rank) {
    if (rank == call.team.rank) {
      if (!has_own_routing(call, rank)) exchange.fail(known_fault, 0, Awaited::nothing);
      return;
    }
    const Word dispatch = call.routing->dispatch;
    Word note[1];
    if (!exchange.await_header(rank, field::note, note) || note[0] == dispatch) [[likely]]
      return;
    Word ours[field::signature];
    Word theirs[field::signature];
    if (!exchange.await_header(rank, field::kind, theirs)) return;
    // Where the signatures differ too, the note means something else, and that is the error.
    if (exchange.differs(theirs)) return;
    for (int i = 0; i < field::signature; ++i) ours[i] = theirs[i];
    ours[field::extra] |= dispatch << dispatch_shift;
    theirs[field::extra] |= note[0] << dispatch_shift;
    give_up_over(call.team, exchange.sequence(), ErrorCode::mismatch, rank, ours, theirs);
    exchange.fail(known_fault, 0, Awaited::nothing);
  });
}

}  // namespace ub::detail
