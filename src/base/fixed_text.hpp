#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace ub::detail {

/// Text inside a record that travels as plain bytes. Longer text is cut between two characters.
template <std::size_t Capacity>
class FixedText {
 public:
  FixedText() = default;
  explicit FixedText(std::string_view text) {
    std::size_t length = std::min(text.size(), Capacity);
    while (length > 0 && length < text.size() && (text[length] & 0xc0) == 0x80) --length;
    text.copy(characters_.data(), length);
  }

  [[nodiscard]] std::string str() const {
    return {characters_.begin(), std::find(characters_.begin(), characters_.end(), '\0')};
  }

  friend bool operator==(const FixedText&, const FixedText&) = default;

 private:
  std::array<char, Capacity> characters_{};
};

}  // namespace ub::detail
