#pragma once

#include <memory>

#include "io/direct.hpp"
#include "io/pipeline.hpp"

namespace ub::detail {

class Heap;

/// An open file, and the choice of a path for each read from it. Errors leave the file's name to
/// the caller.
class Source {
 public:
  using OnProgress = std::function<void(std::size_t done)>;

  Source(const std::filesystem::path& path, GdsMode mode, IoSystem system);

  [[nodiscard]] const File& file() const { return file_; }
  [[nodiscard]] const ReadReport& last_read() const { return report_; }

  /// Fills `to`, which lies within the file's size, in the order of `stream`.
  void read(std::span<std::byte> to, std::uint64_t offset, Stream stream,
            const OnProgress& on_progress);

 private:
  /// `heap` holds the destination, unless it is null.
  void read_to_gpu(int gpu, const std::shared_ptr<Heap>& heap, const Transfer& transfer,
                   Stream stream);
  /// Gives how far it got, which is all the way unless it has given up on cuFile.
  std::size_t read_directly(const Driver& gpu, const Transfer& transfer, Stream stream);
  /// Whether `work` succeeded. Under `automatic`, a failure ends the use of cuFile.
  bool try_cufile(const std::function<void()>& work);

  IoSystem system_;
  GdsMode mode_;
  File file_;
  std::unique_ptr<DirectFile> direct_;
  std::string why_not_direct_;  ///< Empty for as long as cuFile may work.
  std::unique_ptr<Staging> staging_;
  ReadReport report_;
};

}  // namespace ub::detail
