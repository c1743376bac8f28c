#include <string>

#include "adapters/c/boundary.hpp"
#include "base/settings.hpp"
#include "device/gpus.hpp"

using namespace ub;
using namespace ub::detail::c;
using detail::fail;

namespace {

Bootstrap convert(const ub_bootstrap* given) {
  const ub_bootstrap bootstrap = read_struct(&required(given, "bootstrap"), "the bootstrap");
  if (bootstrap.nccl_comm != nullptr) {
    if (bootstrap.all_gather == nullptr) return nccl_bootstrap(bootstrap.nccl_comm);
    fail(ErrorCode::invalid_argument, "the bootstrap has both an all_gather and an nccl_comm");
  }
  if (bootstrap.all_gather == nullptr) fail(ErrorCode::invalid_argument, "all_gather is NULL");
  const auto all_gather = [bootstrap](auto mine, auto all, auto timeout) {
    const int result = bootstrap.all_gather(bootstrap.context, mine.data(), all.data(), mine.size(),
                                            timeout.count());
    if (result == 0) return;
    fail(result == UB_ERROR_TIMEOUT ? ErrorCode::timeout : ErrorCode::system,
         "all_gather returned {}", result);
  };
  return callback_bootstrap(bootstrap.rank, bootstrap.world_size, all_gather, [bootstrap] {
    if (bootstrap.while_waiting != nullptr) bootstrap.while_waiting(bootstrap.context);
  });
}

ManagerOptions convert(const ub_manager_options* given) {
  const ub_manager_options options = read_struct(given, "the manager's options");
  return {.backend = choice<Backend>(options.backend),
          // Any of a device's spellings passes through as it is.
          .device = options.device != nullptr ? std::optional(Device::uuid(options.device))
                                              : std::nullopt,
          .mapping = choice<Mapping>(options.mapping),
          .network = choice<Network>(options.network),
          .node_id = if_set<std::string>(options.node_id),
          .heap_size = if_set<std::size_t>(options.heap_size),
          .timeout = if_set<std::chrono::milliseconds>(options.timeout_ms),
          .algorithm = choice<Algorithm>(options.algorithm),
          .max_blocks = if_set<int>(options.max_blocks),
          .log = choice<LogLevel>(options.log),
          .tuning_table = if_set<std::string>(options.tuning_table)};
}

int rank_for_each_gpu(const ManagerOptions& options) {
  if (detail::resolve_settings(options).backend == Backend::host) return 1;
  return std::max(1, static_cast<int>(detail::survey_gpus().gpus.size()));
}

}  // namespace

const char* ub_version() { return version(); }

ub_status ub_size_in_bytes(ub_data_type type, size_t count, size_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = size_in_bytes(static_cast<DataType>(type), count); });
}

ub_status ub_manager_create(const ub_bootstrap* bootstrap, const ub_manager_options* options,
                            ub_manager** manager) {
  return guarded([&] {
    ub_manager*& result = required(manager, "manager");
    result = wrap(UserBuffersManager(convert(bootstrap), convert(options)));
  });
}

ub_status ub_manager_destroy(ub_manager* manager) {
  return guarded([&] {
    if (UserBuffersManager::is_initialized() &&
        object_of(manager) == &UserBuffersManager::get_instance()) {
      fail(ErrorCode::invalid_argument, "that is the process-wide manager, which ub_finalize ends");
    }
    delete object_of(manager);
  });
}

ub_status ub_initialize(const ub_bootstrap* bootstrap, const ub_manager_options* options) {
  return guarded([&] { UserBuffersManager::initialize(convert(bootstrap), convert(options)); });
}

ub_status ub_get_instance(ub_manager** manager) {
  return guarded(
      [&] { required(manager, "manager") = handle_of(&UserBuffersManager::get_instance()); });
}

void ub_finalize() { UserBuffersManager::finalize(); }

ub_status ub_create_all(int* world_size, const ub_manager_options* options, ub_manager** managers,
                        ub_communicator** communicators, int capacity) {
  return guarded([&] {
    required(managers, "managers");
    const ManagerOptions converted = convert(options);
    const int size =
        required(world_size, "world_size") != 0 ? *world_size : rank_for_each_gpu(converted);
    if (size > capacity) {
      fail(ErrorCode::invalid_argument, "there are {} ranks, and the capacity is {}", size,
           capacity);
    }
    std::vector<UserBuffersManager> made = UserBuffersManager::create_all(size, converted);
    if (communicators != nullptr) {
      for (int rank = 0; Communicator& comm : Communicator::create_all(made)) {
        communicators[rank++] = wrap(std::move(comm));
      }
    }
    for (int rank = 0; rank < size; ++rank) managers[rank] = wrap(std::move(made[rank]));
    *world_size = size;
  });
}

ub_status ub_reserve(ub_manager* manager, size_t bytes) {
  return guarded([&] { unwrap(manager).reserve(bytes); });
}

ub_status ub_reserve_all(ub_manager* const* managers, int world_size, size_t bytes) {
  return guarded(
      [&] { UserBuffersManager::reserve_all(ManagerViews(managers, world_size).all(), bytes); });
}

ub_status ub_manager_get_info(const ub_manager* manager, ub_manager_info* info) {
  return guarded([&] {
    const UserBuffersManager& object = unwrap(manager);
    write_struct(info,
                 {0, object.rank(), object.world_size(),
                  static_cast<ub_backend>(object.backend()) + 1, object.device()},
                 "info");
  });
}

ub_status ub_manager_get_usage(const ub_manager* manager, ub_usage* usage) {
  return guarded([&] {
    const Usage now = unwrap(manager).usage();
    write_struct(
        usage,
        {0, now.capacity, now.in_use, now.peak, now.graph_held, now.overhead, now.staged_calls},
        "usage");
  });
}

ub_status ub_manager_describe(const ub_manager* manager, const char** text) {
  return guarded([&] {
    thread_local std::string kept;
    kept = unwrap(manager).describe();
    required(text, "text") = kept.c_str();
  });
}

ub_status ub_suspend(ub_manager* manager, ub_contents contents) {
  return guarded([&] { unwrap(manager).suspend(static_cast<Contents>(contents)); });
}

ub_status ub_suspend_all(ub_manager* const* managers, int world_size, ub_contents contents) {
  return guarded([&] {
    UserBuffersManager::suspend_all(ManagerViews(managers, world_size).all(),
                                    static_cast<Contents>(contents));
  });
}

ub_status ub_resume(ub_manager* manager) {
  return guarded([&] { unwrap(manager).resume(); });
}

ub_status ub_resume_all(ub_manager* const* managers, int world_size) {
  return guarded([&] { UserBuffersManager::resume_all(ManagerViews(managers, world_size).all()); });
}

ub_status ub_manager_is_asleep(const ub_manager* manager, int* is_asleep) {
  return guarded([&] { required(is_asleep, "is_asleep") = unwrap(manager).is_asleep() ? 1 : 0; });
}

ub_status ub_recover(ub_manager* manager, const ub_bootstrap* bootstrap, int64_t timeout_ms) {
  return guarded([&] {
    unwrap(manager).recover(convert(bootstrap), if_set<std::chrono::milliseconds>(timeout_ms));
  });
}

ub_status ub_manager_get_blueprint(const ub_manager* manager, const void** blueprint,
                                   size_t* bytes) {
  return guarded([&] {
    const void*& data = required(blueprint, "blueprint");
    std::size_t& size = required(bytes, "bytes");
    thread_local std::vector<std::byte> kept;
    kept = unwrap(manager).blueprint();
    data = kept.data();
    size = kept.size();
  });
}

ub_status ub_manager_create_newcomer(const void* blueprint, size_t bytes,
                                     const ub_manager_options* options, ub_manager** manager) {
  return guarded([&] {
    ub_manager*& result = required(manager, "manager");
    const std::byte& first = required(static_cast<const std::byte*>(blueprint), "blueprint");
    result = wrap(UserBuffersManager::newcomer({&first, bytes}, convert(options)));
  });
}
