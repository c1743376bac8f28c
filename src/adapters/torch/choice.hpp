#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "base/quantities.hpp"

namespace ub::pytorch {

/// The value of an enumeration that `text` names, with '_' or '-' between its words.
template <class Enum>
Enum parse_choice(std::string_view argument, std::string_view text) {
  if (const auto value = detail::value_named<Enum>(detail::normalized(text))) return *value;
  std::string choices;
  for (const std::string_view name : detail::names_of(Enum{})) {
    choices += fmt::format("{}'{}'", choices.empty() ? "" : ", ", name);
  }
  std::ranges::replace(choices, '-', '_');
  detail::fail(ErrorCode::invalid_argument, "{} is '{}', but takes: {}", argument, text, choices);
}

}  // namespace ub::pytorch
