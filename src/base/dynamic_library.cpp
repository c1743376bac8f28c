#include "base/dynamic_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <utility>

#include "base/fail.hpp"

namespace ub::detail {

DynamicLibrary::DynamicLibrary(std::string name)
    : name_(std::move(name)), handle_(::dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) failure_ = ::dlerror();
}

std::string DynamicLibrary::path() const {
  link_map* map = nullptr;
  if (handle_ == nullptr || ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    return name_;
  }
  return map->l_name;
}

void* DynamicLibrary::address_of(const char* symbol, bool required) const {
  void* address = handle_ == nullptr ? nullptr : ::dlsym(handle_, symbol);
  if (address != nullptr || !required) return address;
  if (handle_ == nullptr) fail(ErrorCode::unsupported, "{}", failure_);
  fail(ErrorCode::unsupported, "{} is too old: it lacks {}", path(), symbol);
}

}  // namespace ub::detail
