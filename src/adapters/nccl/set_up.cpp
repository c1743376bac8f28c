#include "adapters/nccl/set_up.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "adapters/nccl/arena.hpp"
#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/settings.hpp"
#include "base/limits.hpp"
#include "base/log.hpp"

namespace ub::detail::stand_in {
namespace {

using namespace std::chrono_literals;

/// A manager keeps its bootstrap for the sub-groups that follow. So the bootstrap finds the
/// communicators whose abort ends a wait through the thread that it runs on.
thread_local std::array<const Entry*, 2> entries_being_set_up{};

void check_not_aborted() {
  for (const Entry* entry : entries_being_set_up) {
    if (entry != nullptr) entry->check_not_ended();
  }
}

/// One rank's place in the communicator.
struct Place {
  int rank = 0;
  int size = 0;
  int device = 0;
};

/// What a rank tells the others before they make anything.
struct Offer {
  std::uint64_t family = 0;  ///< The name of a manager that it can share, or 0.
  std::uint64_t world_rank = 0;
  std::uint64_t max_size = 0;
};

Place place_in(Entry& entry) {
  const auto pin = entry.pin();
  Place place;
  check(nccl().CommUserRank(entry.comm(), &place.rank));
  check(nccl().CommCount(entry.comm(), &place.size));
  check(nccl().CommCuDevice(entry.comm(), &place.device));
  return place;
}

ManagerOptions options_for(int device) {
  ManagerOptions options{.device = Device::ordinal(device), .network = Network::off};
  // NCCL's buffers are on a GPU, so the host backend is never chosen unasked.
  if (resolve_settings({}).backend == Backend::host) {
    options.device = Device::current();
  } else {
    options.backend = Backend::cuda;
  }
  // A rank may load or compile for many minutes while its peers wait in a call.
  if (!from_environment("TIMEOUT")) options.timeout = 1h;
  if (!needs_arena(device)) options.heap_size = 0;
  return options;
}

bool is_healthy(const Carrier& carrier) {
  try {
    carrier.communicator.check();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// The result logs only the first time that it is called.
std::function<void(const Error&)> failure_logger(int rank) {
  return [rank, once = std::make_shared<std::once_flag>()](const Error& error) {
    std::call_once(*once, warn, rank,
                   fmt::format("an NCCL communicator has failed: {}", error.what()));
  };
}

std::shared_ptr<Family> make_family(const Entry& entry, const std::shared_ptr<Meeting>& meeting,
                                    const Place& place, const ManagerOptions& options) {
  const Bootstrap bootstrap = callback_bootstrap(
      place.rank, place.size,
      [meeting](auto mine, auto all, auto timeout) {
        meeting->all_gather(mine, all, {timeout, check_not_aborted});
      },
      check_not_aborted);
  return std::make_shared<Family>(UserBuffersManager(bootstrap, options), entry.name());
}

/// Every step fails on all ranks or on none. Gives null if not all ranks have come.
std::shared_ptr<Carrier> make_carrier(const Entry& entry, const std::shared_ptr<Meeting>& meeting,
                                      const std::shared_ptr<Carrier>& parent, const Place& place) {
  const ManagerOptions options = options_for(place.device);
  const Settings settings = resolve_settings(options);
  Offer offer{.max_size = max_carried_size()};
  const Meeting::Limit limit{settings.timeout, check_not_aborted};
  if (!meeting->open(place.rank, place.size, limit)) return nullptr;

  // Ranks must make a manager's sub-groups in one order. Two splits that run at once have none, so
  // the one that finds the manager busy on any rank makes a manager of its own.
  std::unique_lock<std::mutex> turn;
  if (parent && is_healthy(*parent))
    turn = std::unique_lock(parent->family->setting_up, std::try_to_lock);
  if (turn) {
    offer.family = parent->family->name;
    offer.world_rank = parent->family->manager.rank();
  }
  const std::vector<Offer> offers = meeting->gather(offer, limit);
  const bool shares =
      turn && std::ranges::count(offers, offer.family, &Offer::family) == place.size;
  if (!shares) turn = {};
  std::vector<int> members(offers.size());
  std::ranges::transform(offers, members.begin(), &Offer::world_rank);

  const Log log(settings.log, place.rank);
  const CommunicatorOptions communicator_options{
      .on_error = failure_logger(place.rank),
      .warn_after = std::min<std::chrono::milliseconds>(1min, settings.timeout / 2),
      .buffer_sends = true};
  const auto family = shares ? parent->family : make_family(entry, meeting, place, options);
  Communicator communicator =
      shares ? Communicator::of_ranks(family->manager, members, communicator_options)
             : Communicator(family->manager, communicator_options);
  if (nccl_mixes_graphs(entry.mixes_graphs())) communicator.order_replays();
  try {
    if (!shares) open_arena(family, place.device);
  } catch (const Error& error) {  // It is a matter of this rank alone.
    log.warn(fmt::format("ncclMemAlloc cannot use the heap: {}", error.what()));
  }
  log.info(fmt::format("carrying an NCCL communicator of {} ranks, on {}", place.size,
                       shares ? "its parent's heap" : "a manager of its own"));
  return std::make_shared<Carrier>(Carrier{family, std::move(communicator), meeting, place.device,
                                           std::ranges::min(offers, {}, &Offer::max_size).max_size,
                                           settings.timeout, communicator_options.on_error});
}

Verdict try_to_carry(Entry& entry, const std::shared_ptr<Meeting>& meeting,
                     const std::shared_ptr<Carrier>& parent) {
  const Place place = place_in(entry);
  if (place.size == 1) return Verdict::one_rank;
  if (place.size > max_node_ranks) return Verdict::too_many_ranks;
  try {
    auto carrier = make_carrier(entry, meeting, parent, place);
    if (!carrier) return Verdict::ranks_elsewhere;
    entry.carry_by(std::move(carrier));
    return Verdict::carried;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::aborted) throw;
    if (error.code() == ErrorCode::peer_lost || error.code() == ErrorCode::timeout) {
      failure_logger(place.rank)(error);
      throw;  // NCCL would wait for ever for such a rank.
    }
    // Every later communicator is likely to fail in the same way.
    static std::atomic<bool> has_warned = false;
    if (!has_warned.exchange(true))
      warn(place.rank,
           fmt::format("an NCCL communicator's calls all go to NCCL: {}", error.what()));
    return Verdict::set_up_failed;
  }
}

}  // namespace

EndsWith::EndsWith(const Entry& entry, const Entry* parent) {
  entries_being_set_up = {&entry, parent};
}

EndsWith::~EndsWith() { entries_being_set_up = {}; }

void set_up(Entry& entry, const std::shared_ptr<Meeting>& meeting, const Origin& origin) {
  const EndsWith ends_with(entry, origin.parent.get());
  Verdict verdict{};
  try {
    verdict = try_to_carry(entry, meeting, origin.carrier);
  } catch (...) {
    meeting->leave();
    entry.fail(current_failure());
    throw;
  }
  if (verdict == Verdict::carried) return;
  meeting->leave();
  entry.forward_all(verdict);
  if (verdict != Verdict::one_rank) close_arenas();
}

}  // namespace ub::detail::stand_in
