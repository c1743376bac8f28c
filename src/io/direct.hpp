#pragma once

#include <memory>
#include <string>

#include <userbuffers/stream_reader.hpp>

#include "io/file.hpp"

namespace ub::detail {

/// A file that cuFile has registered.
class DirectFile {
 public:
  virtual ~DirectFile() = default;

  [[nodiscard]] virtual ReadReport report() const = 0;
  /// Blocks, and is ordered with no stream. The destination's GPU must be the current one.
  virtual void read(std::span<std::byte> to, std::uint64_t offset) const = 0;
};

/// Throws where cuFile is absent, does not start or refuses the file, which outlives the result.
std::unique_ptr<DirectFile> open_direct(const File& file, const IoSystem& system);

/// The file and version of cuFile, or why there is none. It loads it.
std::string describe_cufile();

}  // namespace ub::detail
