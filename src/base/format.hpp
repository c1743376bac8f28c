#pragma once

// fmt::format. Until fmt 11 it is in a header that compiles much faster.

#include <fmt/core.h>
#if FMT_VERSION >= 110000
#include <fmt/format.h>
#endif
