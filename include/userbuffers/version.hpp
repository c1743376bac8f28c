#pragma once

#include <userbuffers/version.h>

#include <userbuffers/export.hpp>

namespace ub {

/// The version of the library that is loaded, as "major.minor.patch".
[[nodiscard]] USERBUFFERS_API const char* version() noexcept;

}  // namespace ub
