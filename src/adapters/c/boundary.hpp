#pragma once

// What every call of the C interface does at its edge.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

// Padding in a struct would hide the members that later releases add.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include <userbuffers/userbuffers.h>
#pragma GCC diagnostic pop
#include <userbuffers/userbuffers.hpp>

#include "base/fail.hpp"
#include "base/names.hpp"

namespace ub::detail::c {

/// Makes the exception in flight this thread's last error.
ub_status record_exception() noexcept;

template <class Work>
ub_status guarded(Work work) noexcept {
  try {
    work();
    return UB_SUCCESS;
  } catch (...) {
    return record_exception();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(ErrorCode::invalid_argument, "the argument {} is NULL", name);
  return *pointer;
}

// A handle is the address of its C++ object.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define UB_HANDLE(Handle, Object, name)                                                            \
  inline auto* object_of(Handle* handle) { return reinterpret_cast<Object*>(handle); }             \
  inline auto* object_of(const Handle* handle) { return reinterpret_cast<const Object*>(handle); } \
  inline auto* handle_of(Object* object) { return reinterpret_cast<Handle*>(object); }             \
  inline auto& unwrap(Handle* handle) { return required(object_of(handle), name); }                \
  inline auto& unwrap(const Handle* handle) { return required(object_of(handle), name); }
UB_HANDLE(ub_manager, UserBuffersManager, "manager")
UB_HANDLE(ub_communicator, Communicator, "communicator")
UB_HANDLE(ub_region, Region, "region")
UB_HANDLE(ub_graph_pool, GraphPool, "pool")
UB_HANDLE(ub_registration, Registration, "registration")
UB_HANDLE(ub_request, Request, "request")
UB_HANDLE(ub_reader, StreamReader, "reader")
UB_HANDLE(ub_shared_region, SharedRegion, "shared")
// NOLINTEND(bugprone-macro-parentheses)
#undef UB_HANDLE

/// A new handle for `object`.
template <class Object>
auto* wrap(Object object) {
  return handle_of(new Object(std::move(object)));
}

/// What `check` gives. If it throws, the collective that it is for counts as refused.
template <class Check>
decltype(auto) or_refuse(ub_communicator* communicator, Stream stream, Check check) {
  Communicator& comm = unwrap(communicator);
  try {
    return check();
  } catch (const Error& error) {
    comm.refuse(error.what(), stream);
    throw;
  }
}

// A struct's size in the first release that had it, which ended with the member named here.
template <class Struct>
extern const std::size_t first_size;
// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-sizeof-expression): it declares, from any member
#define UB_FIRST_ENDED_WITH(Struct, member)         \
  template <>                                       \
  inline constexpr std::size_t first_size<Struct> = \
      offsetof(Struct, member) + sizeof(Struct::member)
UB_FIRST_ENDED_WITH(ub_bootstrap, nccl_comm);
UB_FIRST_ENDED_WITH(ub_manager_options, tuning_table);
UB_FIRST_ENDED_WITH(ub_manager_info, device);
UB_FIRST_ENDED_WITH(ub_usage, staged_calls);
UB_FIRST_ENDED_WITH(ub_allocate_options, reserved);
UB_FIRST_ENDED_WITH(ub_descriptor, segment);
UB_FIRST_ENDED_WITH(ub_communicator_options, context);
UB_FIRST_ENDED_WITH(ub_communicator_info, world_size);
UB_FIRST_ENDED_WITH(ub_call_options, shape_digest);
UB_FIRST_ENDED_WITH(ub_rms_norm_arguments, power_of_two_scales);
UB_FIRST_ENDED_WITH(ub_send_arguments, options);
UB_FIRST_ENDED_WITH(ub_recv_arguments, options);
UB_FIRST_ENDED_WITH(ub_expert_layout, top_k);
UB_FIRST_ENDED_WITH(ub_dispatch_arguments, reserved);
UB_FIRST_ENDED_WITH(ub_combine_arguments, reserved);
UB_FIRST_ENDED_WITH(ub_reader_options, reserved);
UB_FIRST_ENDED_WITH(ub_reader_info, reserved);
// NOLINTEND(bugprone-macro-parentheses,bugprone-sizeof-expression)
#undef UB_FIRST_ENDED_WITH

/// The size that the caller's struct gives. Throws for one that no release has had, such as a
/// pointer's.
std::size_t checked_size(const void* theirs, std::size_t least, std::string_view name);

/// The caller's struct, which may be null, older or newer. What it lacks is zero.
template <class Struct>
Struct read_struct(const Struct* theirs, std::string_view name) {
  Struct ours{};
  if (theirs == nullptr) return ours;
  const std::span bytes(reinterpret_cast<const std::byte*>(theirs),
                        checked_size(theirs, first_size<Struct>, name));
  const std::size_t known = std::min(bytes.size(), sizeof ours);
  bool has_unknown =
      std::ranges::any_of(bytes.subspan(known), [](std::byte byte) { return byte != std::byte{}; });
  std::memcpy(&ours, theirs, known);
  if constexpr (requires { ours.reserved; }) has_unknown |= ours.reserved != 0;
  if (has_unknown) {
    fail(ErrorCode::unsupported, "{} sets a member that release {} does not know", name, version());
  }
  return ours;
}

/// Fills as much as the caller has room for, and zeroes what this release does not know.
template <class Struct>
void write_struct(Struct* theirs, Struct ours, std::string_view name) {
  ours.struct_size = checked_size(&required(theirs, name), first_size<Struct>, name);
  std::memset(theirs, 0, ours.struct_size);
  std::memcpy(theirs, &ours, std::min(ours.struct_size, sizeof ours));
}

/// Nothing for 0.
template <class Result, class Value>
std::optional<Result> if_set(Value value) {
  return value == Value{} ? std::nullopt : std::optional<Result>(value);
}

/// A choice among the settings, whose C values are one more than those of C++. One that is out of
/// range goes on as it is, so that the C++ call refuses it on every rank.
template <class Enum>
std::optional<Enum> choice(std::int32_t value) {
  if (value == 0) return std::nullopt;
  return static_cast<Enum>(value > 0 && is_known(static_cast<Enum>(value - 1)) ? value - 1 : value);
}

/// The managers behind some handles, side by side, as the C++ calls for a whole group take them.
class ManagerViews {
 public:
  ManagerViews(ub_manager* const* handles, int world_size);
  ManagerViews(const ManagerViews&) = delete;
  ManagerViews& operator=(const ManagerViews&) = delete;
  ~ManagerViews();

  [[nodiscard]] std::span<UserBuffersManager> all() { return views_; }

 private:
  std::vector<UserBuffersManager> views_;
};

}  // namespace ub::detail::c
