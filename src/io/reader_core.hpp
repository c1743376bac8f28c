#pragma once

#include <memory>

#include <userbuffers/communicator.hpp>
#include <userbuffers/stream_reader.hpp>

#include "io/source.hpp"

namespace ub::detail {

/// What a StreamReader stands for: a source, and a cursor in it.
class ReaderCore {
 public:
  explicit ReaderCore(GdsMode mode, IoSystem system = {});

  void open(const std::filesystem::path& path);
  void close() noexcept { source_.reset(); }
  [[nodiscard]] bool is_open() const noexcept { return source_ != nullptr; }
  /// Throws unless a file is open.
  [[nodiscard]] const std::shared_ptr<Source>& source() const;
  [[nodiscard]] std::uint64_t position() const { return position_; }
  std::uint64_t seek(std::int64_t offset, SeekFrom from);
  std::size_t read(void* destination, std::size_t bytes, Stream stream);
  void set_progress_callback(StreamReader::Progress callback) { progress_ = std::move(callback); }

  // In collective.cpp.
  void collective_open(Communicator& comm, const std::filesystem::path& path, Stream stream);
  std::size_t collective_read(Communicator& comm, void* destination, std::size_t bytes,
                              Stream stream);

 private:
  /// These two put the path into their errors.
  [[nodiscard]] std::shared_ptr<Source> make_source(const std::filesystem::path& path) const;
  static void naming(const std::string& path, std::string_view verb,
                     const std::function<void()>& work);

  /// How many of `bytes` there are after the cursor.
  [[nodiscard]] std::size_t available(std::size_t bytes) const;

  GdsMode mode_;
  IoSystem system_;
  std::shared_ptr<Source> source_;  ///< A read shares it, in case its callback closes the reader.
  std::uint64_t position_ = 0;
  StreamReader::Progress progress_;
};

}  // namespace ub::detail
