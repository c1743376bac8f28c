#include <utility>

#include "adapters/c/boundary.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

CommunicatorOptions convert(const ub_communicator_options* given) {
  const ub_communicator_options options = read_struct(given, "the communicator's options");
  CommunicatorOptions result{.timeout = if_set<std::chrono::milliseconds>(options.timeout_ms),
                             .algorithm = choice<Algorithm>(options.algorithm),
                             .max_blocks = if_set<int>(options.max_blocks),
                             .trap_on_failure = options.trap_on_failure != 0,
                             .buffer_sends = options.buffer_sends != 0};
  if (options.on_error != nullptr) {
    result.on_error = [options](const Error& error) {
      options.on_error(options.context, static_cast<ub_status>(error.code()),
                       error.rank().value_or(-1), error.what());
    };
  }
  return result;
}

}  // namespace

ub_status ub_communicator_create(ub_manager* manager, const ub_communicator_options* options,
                                 ub_communicator** communicator) {
  return guarded([&] {
    ub_communicator*& result = required(communicator, "communicator");
    result = wrap(Communicator(unwrap(manager), convert(options)));
  });
}

ub_status ub_communicator_create_all(ub_manager* const* managers, int world_size,
                                     const ub_communicator_options* options,
                                     ub_communicator** communicators) {
  return guarded([&] {
    ManagerViews views(managers, world_size);
    required(communicators, "communicators");
    for (int rank = 0;
         Communicator& comm : Communicator::create_all(views.all(), convert(options))) {
      communicators[rank++] = wrap(std::move(comm));
    }
  });
}

ub_status ub_communicator_of_ranks(ub_manager* manager, const int* ranks, int count,
                                   const ub_communicator_options* options,
                                   ub_communicator** communicator) {
  return guarded([&] {
    ub_communicator*& result = required(communicator, "communicator");
    if (count < 1) detail::fail(ErrorCode::invalid_argument, "a group cannot have {} ranks", count);
    const std::span members(&required(ranks, "ranks"), count);
    result = wrap(Communicator::of_ranks(unwrap(manager), {members.begin(), members.end()},
                                         convert(options)));
  });
}

ub_status ub_communicator_split(const ub_communicator* communicator, int color, int key,
                                const ub_communicator_options* options, ub_communicator** group) {
  return guarded([&] {
    ub_communicator*& result = required(group, "group");
    std::optional<Communicator> made = unwrap(communicator).split(color, key, convert(options));
    result = made ? wrap(std::move(*made)) : nullptr;
  });
}

void ub_communicator_destroy(ub_communicator* communicator) { delete object_of(communicator); }

ub_status ub_communicator_get_info(const ub_communicator* communicator,
                                   ub_communicator_info* info) {
  return guarded([&] {
    const Communicator& comm = unwrap(communicator);
    write_struct(info, {0, comm.rank(), comm.world_size()}, "info");
  });
}

ub_status ub_communicator_world_ranks(const ub_communicator* communicator, int* ranks,
                                      int capacity) {
  return guarded([&] {
    const std::vector<int> members = unwrap(communicator).world_ranks();
    if (std::cmp_less(capacity, members.size())) {
      detail::fail(ErrorCode::invalid_argument, "the group has {} ranks, and the capacity is {}",
                   members.size(), capacity);
    }
    std::ranges::copy(members, &required(ranks, "ranks"));
  });
}

ub_status ub_communicator_synchronize(ub_communicator* communicator, ub_stream stream) {
  return guarded([&] { unwrap(communicator).synchronize(stream); });
}

ub_status ub_communicator_set_timeout(ub_communicator* communicator, int64_t timeout_ms) {
  return guarded([&] { unwrap(communicator).set_timeout(std::chrono::milliseconds(timeout_ms)); });
}

ub_status ub_communicator_order_replays(ub_communicator* communicator) {
  return guarded([&] { unwrap(communicator).order_replays(); });
}

ub_status ub_communicator_check(const ub_communicator* communicator) {
  return guarded([&] { unwrap(communicator).check(); });
}

ub_status ub_communicator_refuse(ub_communicator* communicator, const char* reason,
                                 ub_stream stream) {
  return guarded(
      [&] { unwrap(communicator).refuse(reason != nullptr ? reason : "no reason given", stream); });
}

ub_status ub_communicator_abort(ub_communicator* communicator, const char* reason) {
  return guarded(
      [&] { unwrap(communicator).abort(reason != nullptr ? reason : "no reason given"); });
}

ub_status ub_communicator_suspend(ub_communicator* communicator) {
  return guarded([&] { unwrap(communicator).suspend(); });
}

ub_status ub_communicator_resume(ub_communicator* communicator) {
  return guarded([&] { unwrap(communicator).resume(); });
}
