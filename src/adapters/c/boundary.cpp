#include "adapters/c/boundary.hpp"

#include <array>
#include <new>

#include "bootstrap/group.hpp"
#include "manager/access.hpp"

namespace ub::detail::c {
namespace {

// Fixed in size, so that recording an error cannot fail.
thread_local std::array<char, 2048> last_error{};
thread_local int last_error_rank = -1;
thread_local int last_error_group_rank = -1;

ub_status record(ErrorCode code, std::string_view message, std::optional<int> rank = {},
                 std::optional<int> group_rank = {}) noexcept {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  last_error_rank = rank.value_or(-1);
  last_error_group_rank = group_rank.value_or(-1);
  return static_cast<ub_status>(code);
}

}  // namespace

ub_status record_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.code(), error.what(), error.rank(), error.group_rank());
  } catch (const std::bad_alloc&) {
    return record(ErrorCode::out_of_memory, "the host is out of memory");
  } catch (const std::exception& error) {
    return record(ErrorCode::system, error.what());
  } catch (...) {
    return record(ErrorCode::system, "an unknown exception");
  }
}

std::size_t checked_size(const void* theirs, std::size_t least, std::string_view name) {
  std::size_t size = 0;
  std::memcpy(&size, theirs, sizeof size);
  if (size < least || size > 4096 || size % sizeof size != 0) {
    fail(ErrorCode::invalid_argument, "the struct_size of {} is {}; set it to the struct's sizeof",
         name, size);
  }
  return size;
}

ManagerViews::ManagerViews(ub_manager* const* handles, int world_size) {
  check_world_size(world_size);
  const std::span given(&required(handles, "managers"), world_size);
  for (const ub_manager* handle : given) unwrap(handle);
  views_.reserve(given.size());
  for (const ub_manager* handle : given) {
    views_.push_back(Access::wrap<UserBuffersManager>(Access::core(unwrap(handle))));
  }
}

ManagerViews::~ManagerViews() {
  for (UserBuffersManager& view : views_) Access::forget(view);
}

}  // namespace ub::detail::c

const char* ub_last_error() { return ub::detail::c::last_error.data(); }
int ub_last_error_rank() { return ub::detail::c::last_error_rank; }
int ub_last_error_group_rank() { return ub::detail::c::last_error_group_rank; }
