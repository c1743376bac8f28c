// The one compiled copy of fmt. Linking libfmt would tie the binaries to a distribution's version,
// and its header-only mode in every file would triple the time of a build. It serves
// `fmt::format` alone: an optimised build keeps nothing else, such as `fmt::format_to`.

#define FMT_HEADER_ONLY
#include <fmt/format.h>

namespace ub::detail {

[[gnu::used]] std::string (*const fmt_instance)(fmt::string_view, fmt::format_args) = fmt::vformat;

}  // namespace ub::detail
