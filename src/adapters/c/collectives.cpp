#include "adapters/c/boundary.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

CommunicatorOptions convert(const ub_communicator_options* given) {
  const ub_communicator_options options = read_struct(given, "the communicator's options");
  CommunicatorOptions result{.timeout = if_set<std::chrono::milliseconds>(options.timeout_ms),
                             .algorithm = choice<Algorithm>(options.algorithm),
                             .max_blocks = if_set<int>(options.max_blocks)};
  if (options.on_error != nullptr) {
    result.on_error = [options](const Error& error) {
      options.on_error(options.context, static_cast<ub_status>(error.code()),
                       error.rank().value_or(-1), error.what());
    };
  }
  return result;
}

CallOptions convert(const ub_call_options* given) {
  const ub_call_options options = read_struct(given, "the call's options");
  return {.op = static_cast<ReduceOp>(options.op), .tag = options.tag};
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

void ub_communicator_destroy(ub_communicator* communicator) { delete object_of(communicator); }

ub_status ub_all_reduce(ub_communicator* communicator, const void* input, void* output,
                        size_t count, ub_data_type type, ub_stream stream,
                        const ub_call_options* options) {
  return guarded([&] {
    unwrap(communicator)
        .all_reduce(input, output, count, static_cast<DataType>(type), stream, convert(options));
  });
}

ub_status ub_synchronize(ub_communicator* communicator, ub_stream stream) {
  return guarded([&] { unwrap(communicator).synchronize(stream); });
}

ub_status ub_check(const ub_communicator* communicator) {
  return guarded([&] { unwrap(communicator).check(); });
}

ub_status ub_abort(ub_communicator* communicator, const char* reason) {
  return guarded(
      [&] { unwrap(communicator).abort(reason != nullptr ? reason : "no reason given"); });
}
