#include <array>

#include <userbuffers/types.hpp>
#include <userbuffers/version.hpp>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "config.hpp"

namespace ub {

std::size_t size_in_bytes(DataType type, std::size_t count) {
  using detail::fail;
  constexpr auto bits =
      std::to_array<std::size_t>({32, 16, 16, 64, 32, 64, 8, 8, 8, 8, 4, 8, 32, 64});
  static_assert(bits.size() == detail::names_of(DataType{}).size());
  if (!detail::is_known(type)) {
    fail(ErrorCode::invalid_argument, "{} is not a DataType", detail::name_of(type));
  }
  const std::size_t width = bits[static_cast<std::size_t>(type)];
  if (width == 4) return count / 2 + count % 2;
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, width / 8, &bytes)) {
    fail(ErrorCode::invalid_argument, "a count of {} {} elements overflows a 64-bit size", count,
         detail::name_of(type));
  }
  return bytes;
}

const char* version() noexcept { return UB_VERSION; }

}  // namespace ub
