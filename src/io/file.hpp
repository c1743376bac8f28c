#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/file_descriptor.hpp"
#include "io/system.hpp"

namespace ub::detail {

/// Gives what `pread` does, for some way of reading.
using ReadSome = std::function<ssize_t(std::span<std::byte> to, std::uint64_t offset)>;

/// A regular file that is open for reading. Thread-safe. Its errors leave the path to the caller.
class File {
 public:
  /// The system outlives it.
  File(const std::filesystem::path& path, const IoSystem& system);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] const FileDescriptor& descriptor() const { return descriptor_; }

  /// Fills `to`, which lies within `size`, or throws.
  void read(std::span<std::byte> to, std::uint64_t offset) const;
  /// The same by another means.
  void read(std::span<std::byte> to, std::uint64_t offset, const ReadSome& read_some) const;
  /// Throws if it no longer reaches to `end`.
  void check_reaches(std::uint64_t end) const;

  /// A hash of its two ends.
  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  std::string path_;
  const IoSystem& system_;
  FileDescriptor descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace ub::detail
