#include "base/quantities.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <limits>
#include <span>

#include "base/format.hpp"

namespace ub::detail {
namespace {

struct Unit {
  std::string_view name;
  std::uint64_t factor;
};

constexpr auto size_units = std::to_array<Unit>({
    {"", 1},
    {"b", 1},
    {"bytes", 1},
    {"k", 1ULL << 10},
    {"kb", 1ULL << 10},
    {"ki", 1ULL << 10},
    {"kib", 1ULL << 10},
    {"m", 1ULL << 20},
    {"mb", 1ULL << 20},
    {"mi", 1ULL << 20},
    {"mib", 1ULL << 20},
    {"g", 1ULL << 30},
    {"gb", 1ULL << 30},
    {"gi", 1ULL << 30},
    {"gib", 1ULL << 30},
    {"t", 1ULL << 40},
    {"tb", 1ULL << 40},
    {"ti", 1ULL << 40},
    {"tib", 1ULL << 40},
});

constexpr auto time_units = std::to_array<Unit>(
    {{"ms", 1}, {"", 1000}, {"s", 1000}, {"m", 60'000}, {"min", 60'000}, {"h", 3'600'000}});

template <class Integer>
std::optional<Integer> parse_digits(std::string_view digits) {
  Integer value = 0;
  const char* first = std::to_address(digits.begin());
  const char* last = first + digits.size();
  const auto [stop, error] = std::from_chars(first, last, value);
  if (error != std::errc{} || stop != last || digits.front() == '-') return std::nullopt;
  return value;
}

/// A decimal number and a unit, in the unit whose factor is 1, rounded down.
std::optional<std::uint64_t> parse_quantity(std::string_view raw, std::span<const Unit> units) {
  const std::string text = normalized(raw);
  const std::size_t number_end = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto unit = std::ranges::find(units, normalized(text.substr(number_end)), &Unit::name);
  if (unit == units.end()) return std::nullopt;

  std::string digits = text.substr(0, number_end);
  std::size_t decimals = 0;
  if (const std::size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    decimals = digits.size() - point;
  }
  const auto number = parse_digits<std::uint64_t>(digits);
  if (!number) return std::nullopt;
  __uint128_t value = __uint128_t{*number} * unit->factor;
  for (; decimals > 0; --decimals) value /= 10;
  if (value > std::numeric_limits<std::int64_t>::max()) return std::nullopt;
  return static_cast<std::uint64_t>(value);
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

std::string normalized(std::string_view text) {
  std::string result(trimmed(text));
  for (char& character : result) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
    if (character == '_') character = '-';
  }
  return result;
}

std::optional<int> parse_count(std::string_view text) {
  return parse_digits<int>(normalized(text));
}

std::optional<std::size_t> parse_size(std::string_view text) {
  return parse_quantity(text, size_units);
}

std::optional<std::chrono::milliseconds> parse_duration(std::string_view text) {
  const auto count = parse_quantity(text, time_units);
  if (!count) return std::nullopt;
  return std::chrono::milliseconds(static_cast<std::int64_t>(*count));
}

std::string format_size(std::size_t bytes) {
  constexpr std::array names{"bytes", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < names.size(); ++unit) bytes /= 1024;
  return fmt::format("{} {}", bytes, names[unit]);
}

std::string format_duration(std::chrono::milliseconds duration) {
  const auto count = duration.count();
  return count % 1000 == 0 ? fmt::format("{} s", count / 1000) : fmt::format("{} ms", count);
}

}  // namespace ub::detail
