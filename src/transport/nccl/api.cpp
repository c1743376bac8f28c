#include "transport/nccl/api.hpp"

#include <future>
#include <thread>

#include "base/dynamic_library.hpp"
#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/stopwatch.hpp"
#include "base/thread.hpp"
#include "transport/nccl/nccl.hpp"

namespace ub::detail {
namespace {

// NCCL exports each function a second time, with a "p" in front, for tools that take over the usual
// name. `ub-run` is such a tool, and the library's own calls must reach NCCL itself.
#define UB_REQUIRE_OF_NCCL(library, function) (library).require<decltype(function)>("p" #function)

NcclApi load_nccl() {
  const DynamicLibrary library(nccl_soname);
  NcclApi api{.path = library.path()};
  UB_REQUIRE_OF_NCCL(library, ncclGetVersion)(&api.version);
  api.error_string = UB_REQUIRE_OF_NCCL(library, ncclGetErrorString);
  api.async_error = UB_REQUIRE_OF_NCCL(library, ncclCommGetAsyncError);
  api.count = UB_REQUIRE_OF_NCCL(library, ncclCommCount);
  api.rank = UB_REQUIRE_OF_NCCL(library, ncclCommUserRank);
  api.device = UB_REQUIRE_OF_NCCL(library, ncclCommCuDevice);
  api.all_gather = UB_REQUIRE_OF_NCCL(library, ncclAllGather);
  api.get_unique_id = UB_REQUIRE_OF_NCCL(library, ncclGetUniqueId);
  api.init_rank = UB_REQUIRE_OF_NCCL(library, ncclCommInitRank);
  api.abort = UB_REQUIRE_OF_NCCL(library, ncclCommAbort);
  const auto find = [&]<class Function>(Function*& member, const char* name) {
    member = library.find<Function>(fmt::format("p{}", name).c_str());
  };
  find(api.last_error, "ncclGetLastError");
  find(api.allocate, "ncclMemAlloc");
  find(api.free, "ncclMemFree");
  find(api.register_window, "ncclCommWindowRegister");
  find(api.deregister_window, "ncclCommWindowDeregister");
  find(api.peer_pointer, "ncclGetPeerDevicePointer");
  return api;
}

}  // namespace

const NcclApi& nccl_api() {
  static const auto& api = *new NcclApi(load_nccl());
  return api;
}

std::string describe_nccl() {
  return text_or_error([] { return nccl_api().describe(); });
}

bool nccl_has_windows() {
  try {
    return nccl_api().peer_pointer != nullptr;
  } catch (const Error&) {
    return false;
  }
}

std::string NcclApi::describe() const {
  return fmt::format("{} ({}.{}.{})", path, version / 10000, version / 100 % 100, version % 100);
}

void NcclApi::check(ncclResult_t result, std::string_view what, ncclComm_t comm) const {
  while (result == ncclInProgress && comm != nullptr) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (const ncclResult_t asked = async_error(comm, &result); asked != ncclSuccess) result = asked;
  }
  if (result == ncclSuccess) return;
  const std::string detail = last_error != nullptr ? last_error(nullptr) : "";
  const bool is_full = detail.find("out of memory") != std::string::npos;  // It has no such code.
  fail(is_full ? ErrorCode::out_of_memory : ErrorCode::system, "{} failed in NCCL: {}{}{}", what,
       error_string(result), detail.empty() ? "" : ": ", detail);
}

void run_within(std::chrono::milliseconds limit, std::string_view what,
                std::function<void()> work) {
  std::packaged_task task(std::move(work));
  std::future<void> outcome = task.get_future();
  std::thread thread = start_thread(std::move(task));
  if (!wait_up_to(limit, [&](auto moment) {
        return outcome.wait_for(moment) == std::future_status::ready;
      })) {
    thread.detach();
    fail(ErrorCode::timeout, "{} did not end in NCCL within {}", what, format_duration(limit));
  }
  thread.join();
  outcome.get();
}

}  // namespace ub::detail
