#pragma once

#include <string>

namespace ub::detail {

/// A library that is found at run time. A copy that the process already holds wins. It is never
/// unloaded, since GPU libraries do not survive that.
class DynamicLibrary {
 public:
  explicit DynamicLibrary(std::string name);

  explicit operator bool() const noexcept { return handle_ != nullptr; }
  /// The loader's reason, where it did not load.
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  /// The file that was loaded.
  [[nodiscard]] std::string path() const;

  /// Null where the library or the function is missing.
  template <class Function>
  [[nodiscard]] Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol, false));
  }

  /// Throws where it is missing.
  template <class Function>
  [[nodiscard]] Function* require(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol, true));
  }

 private:
  void* address_of(const char* symbol, bool required) const;

  std::string name_;
  void* handle_;
  std::string failure_;
};

}  // namespace ub::detail

/// A function of `library`, typed from its vendor's declaration. Vendors version symbols by macro,
/// so the name is expanded before it is quoted.
#define UB_REQUIRE(library, function) (library).require<decltype(function)>(UB_QUOTE(function))
#define UB_QUOTE(text) #text
