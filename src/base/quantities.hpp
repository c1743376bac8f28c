#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace ub::detail {

/// Without white space at its ends.
std::string_view trimmed(std::string_view text);

/// Trimmed, in lower case, and with '-' for '_'.
std::string normalized(std::string_view text);

/// Decimal digits and nothing else.
std::optional<int> parse_count(std::string_view text);

/// "4096", "64m", "64MB", "64 MiB" or "1.5G". Every unit is binary.
std::optional<std::size_t> parse_size(std::string_view text);

/// "500ms", "2.5s", "5min" or "1h". A bare number is seconds.
std::optional<std::chrono::milliseconds> parse_duration(std::string_view text);

/// For people: "64 MiB", or "1000 bytes" where no unit is exact.
std::string format_size(std::size_t bytes);
std::string format_duration(std::chrono::milliseconds duration);

}  // namespace ub::detail
