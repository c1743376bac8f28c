#include "adapters/nccl/preload/routes.hpp"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#include "adapters/nccl/preload/path.hpp"

namespace ub::detail::stand_in {
namespace {

/// Every NCCL has this function, and nothing takes it over. So it tells one copy from another.
constexpr const char* landmark = "pncclGetVersion";

/// A loaded program or library.
struct Object {
  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
  const char* path = nullptr;

  [[nodiscard]] bool holds(const void* address) const {
    const auto number = reinterpret_cast<std::uintptr_t>(address);
    return begin <= number && number < end;
  }
};

/// Where one object's calls go. The list of these only grows.
struct Routes {
  Object caller;
  void* targets[function_count];
  const Routes* next;
};

std::atomic<const Routes*> known_routes = nullptr;

/// For code that no file holds, as a just-in-time compiler makes it, this is the address alone.
Object object_holding(const void* address) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  Object found{number, number + 1};
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* pointer) {
        Object object{.path = info->dlpi_name};
        for (std::size_t index = 0; index < info->dlpi_phnum; ++index) {
          const auto& segment = info->dlpi_phdr[index];
          if (segment.p_type != PT_LOAD) continue;
          const std::uintptr_t begin = info->dlpi_addr + segment.p_vaddr;
          if (object.end == 0) object.begin = begin;
          object.end = begin + segment.p_memsz;  // Segments are listed in the order of addresses.
        }
        auto& result = *static_cast<Object*>(pointer);
        if (!object.holds(reinterpret_cast<void*>(result.begin))) return 0;
        result = object;
        return 1;
      },
      &found);
  return found;
}

Object this_library() { return object_holding(&known_routes); }

/// Null unless it is loaded. It then stays loaded, since routes may lead into it.
void* loaded(const char* path) {
  return path == nullptr || *path == '\0' ? nullptr : ::dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
}

void* symbol_of(void* library, const char* name) {
  return library == nullptr ? nullptr : system_dlsym()(library, name);
}

/// What the loader would bind `name` to for `caller`, if this library were not there. It searches
/// the global scope first, and then the caller's own dependencies.
void* natural_binding(const Object& caller, const char* name) {
  void* found = system_dlsym()(RTLD_NEXT, name);
  return found != nullptr ? found : symbol_of(loaded(caller.path), name);
}

/// The library that does the stand-in's work, which lies beside this one. Null if it cannot load.
void* stand_in_library() {
  static std::atomic<void*> library = nullptr;
  static std::atomic<bool> has_failed = false;
  if (library != nullptr || has_failed) return library;
  const char* own = this_library().path;
  const char* slash = std::strrchr(own, '/');
  char path[PATH_MAX];
  std::snprintf(path, sizeof path, "%.*s%s",
                slash == nullptr ? 0 : static_cast<int>(slash + 1 - own), own, UB_STAND_IN_LIBRARY);
  library = ::dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr && !has_failed.exchange(true)) {
    std::fprintf(stderr, "ub-run: warning: every call goes to NCCL, since %s\n", ::dlerror());
  }
  return library;
}

/// The stand-in's version of NCCL's function `name`, if it can be had.
void* stand_in_for(const char* name, void* original) {
  char own_name[64];
  std::snprintf(own_name, sizeof own_name, "ub_%s", name);
  void* own = original == nullptr ? nullptr : symbol_of(stand_in_library(), own_name);
  return own != nullptr ? own : original;
}

/// The stand-in serves the first NCCL that the process has loaded. A caller that is bound to a
/// second copy keeps that one. So does NCCL, when it calls its own exports, and the stand-in, which
/// seems to be the caller when such a call is the last thing that a function of NCCL does.
void find_targets(Routes& routes) {
  const Object& caller = routes.caller;
  void* nccl = loaded(nccl_library);
  const void* served = symbol_of(nccl, landmark);
  const void* bound = natural_binding(caller, landmark);
  // A caller with no NCCL of its own got the function's address from one that has.
  const bool is_served =
      served != nullptr &&
      (bound != nullptr ? bound == served : natural_binding(caller, "ncclGroupEnd") == nullptr);
  const bool is_inside =
      is_served &&
      (caller.holds(served) || caller.holds(symbol_of(stand_in_library(), "ub_ncclGroupEnd")));
  for (std::size_t index = 0; index < function_count; ++index) {
    const char* name = function_names[index];
    void* original = is_served ? symbol_of(nccl, name) : natural_binding(caller, name);
    routes.targets[index] = is_served && !is_inside ? stand_in_for(name, original) : original;
  }
  ::dlerror();  // The program must not take a failed look-up here for its own.
}

}  // namespace

void* route(Function function, const void* caller) {
  const auto index = static_cast<std::size_t>(function);
  for (const Routes* routes = known_routes; routes != nullptr; routes = routes->next) {
    if (routes->caller.holds(caller)) return routes->targets[index];
  }
  Routes routes{object_holding(caller), {}, nullptr};
  find_targets(routes);
  // Without a target, NCCL may only not have been loaded yet.
  if (routes.targets[index] == nullptr) return nullptr;
  if (auto* kept = static_cast<Routes*>(std::malloc(sizeof routes))) {
    *kept = routes;
    while (!known_routes.compare_exchange_weak(kept->next, kept)) {
    }
  }
  return routes.targets[index];
}

void* look_up(void* handle, Function function, const void* caller) {
  const char* name = function_names[static_cast<std::size_t>(function)];
  void* original = symbol_of(loaded(nccl_library), name);
  void* found = system_dlsym()(handle, name);
  // The global scope has this library's function even where the process has no NCCL.
  const bool is_global = this_library().holds(found);
  if (is_global) found = natural_binding(object_holding(caller), name);
  // This fails once more, and so leaves the right message for dlerror.
  if (found == nullptr) return system_dlsym()(is_global ? RTLD_NEXT : handle, name);
  if (found == original) found = stand_in_for(name, original);
  ::dlerror();
  return found;
}

Dlsym* system_dlsym() {
  static std::atomic<void*> found = nullptr;
  // Its version since glibc 2.34, and before that on x86-64 and on AArch64.
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (found == nullptr) found = ::dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<Dlsym*>(found.load());
}

}  // namespace ub::detail::stand_in

const char* ub_preload_path() { return ub::detail::stand_in::this_library().path; }
