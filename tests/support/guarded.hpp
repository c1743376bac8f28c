#pragma once

#include <gtest/gtest.h>

#include <memory>

#include "support/rank.hpp"

namespace ub::test {

/// A buffer between guard bytes, at an offset that differs by rank. Copies share it.
class Guarded {
 public:
  /// What the guards hold, and the buffer after `clear`.
  static constexpr std::byte filler{0xa5};

  /// `shift` is in bytes, from an aligned address.
  Guarded(const Rank& rank, UserBuffersManager& manager, std::size_t bytes, bool outside = false,
          std::size_t shift = 0);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return bytes_; }

  void load(const Bytes& contents) const;
  void clear() const { load(Bytes(bytes_, filler)); }
  [[nodiscard]] Bytes contents() const { return rank_->download(data(), bytes_); }
  /// And the guards are intact.
  [[nodiscard]] testing::AssertionResult holds(const Bytes& contents) const;

 private:
  const Rank* rank_;
  std::size_t bytes_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace ub::test
