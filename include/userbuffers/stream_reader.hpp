#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include <userbuffers/export.hpp>
#include <userbuffers/region.hpp>
#include <userbuffers/types.hpp>

namespace ub {

class Communicator;

namespace detail {
class ReaderCore;
}  // namespace detail

/// The values are fixed.
enum class SeekFrom { start = 0, cursor = 1, end = 2 };

/// Whether reads into device memory go through cuFile. `automatic` does without it where it is
/// absent or refuses the file, and `required` fails there. The values are fixed.
enum class GdsMode { automatic = 0, required = 1, off = 2 };

/// How bytes travelled. The values are fixed.
enum class ReadPath {
  none = 0,                  ///< No bytes have been read from this file.
  host = 1,                  ///< Plain reads into host memory.
  pinned = 2,                ///< Parallel reads into pinned buffers, which overlap their copies.
  cufile_direct = 3,         ///< From storage to the GPU.
  cufile_compatibility = 4,  ///< cuFile's own plain reads and copies.
  cufile = 5,                ///< Either of those two: cuFile chooses for each read, silently.
};

struct ReadReport {
  ReadPath path = ReadPath::none;
  std::string reason{};  ///< For people: the wording may change.
};

/// Reads a file through the system's page cache, into host memory, device memory or a region.
///
/// It is for one thread at a time, and readers do not affect each other. Calls are local unless
/// marked. An error names the file, and leaves the open file and the cursor as they were.
class USERBUFFERS_API StreamReader {
 public:
  /// The bytes of the running read that have left the file, and all that it will read.
  using Progress = std::function<void(std::size_t done, std::size_t total)>;

  StreamReader();
  explicit StreamReader(const std::filesystem::path& path);

  StreamReader(StreamReader&& other) noexcept;
  StreamReader& operator=(StreamReader&& other) noexcept;
  StreamReader(const StreamReader&) = delete;
  StreamReader& operator=(const StreamReader&) = delete;
  /// It does not wait. Copies that are queued still run.
  virtual ~StreamReader();

  /// Opens a regular file read-only, in place of any other, with the cursor at its start.
  void open(const std::filesystem::path& path);
  void close() noexcept;
  [[nodiscard]] bool is_open() const noexcept;

  /// As it was when the file was opened.
  [[nodiscard]] std::uint64_t size() const;
  [[nodiscard]] std::uint64_t position() const;
  /// Gives the new position, which may be past the end but not before the start.
  std::uint64_t seek(std::int64_t offset, SeekFrom from = SeekFrom::start);
  /// Moves the cursor to the start.
  void reset() { seek(0); }

  /// Reads at the cursor and moves it. Gives the count, which is less than `bytes` only at the end.
  ///
  /// The bytes land after the work that is queued on `stream`, and before what is queued later. The
  /// call returns when they have left the file, for which it may wait for `stream`. Host memory has
  /// them by then. It cannot be captured. After an error the destination may hold some of them.
  /// A region may be dropped at once. A read into pageable memory ignores the default stream.
  std::size_t read(void* destination, std::size_t bytes, Stream stream = {});
  std::size_t read(const Region& region, Stream stream = {}) {
    return read(region.data(), region.size(), stream);
  }

  /// `open` on every rank. Collective, and it waits for `stream`. If one rank cannot open its file,
  /// or the files differ in size or at either end, all get the error. Paths may differ.
  void collective_open(Communicator& comm, const std::filesystem::path& path, Stream stream = {});

  /// `read` of the same bytes on every rank, each of which takes one part from its file.
  /// Collective, and it waits for `stream`. If one rank fails, all get its error and `comm` stays
  /// usable. Only a bad stream is refused before the peers hear of the call.
  std::size_t collective_read(Communicator& comm, void* destination, std::size_t bytes,
                              Stream stream = {});
  std::size_t collective_read(Communicator& comm, const Region& region, Stream stream = {}) {
    return collective_read(comm, region.data(), region.size(), stream);
  }

  /// It runs on the reading thread, now and then and at the end of each read that has bytes. If it
  /// throws, so does the read. It may ask the reader, but not change it.
  void set_progress_callback(Progress callback);

  /// The path of the latest bytes, and why.
  [[nodiscard]] ReadReport last_read() const;

 protected:
  explicit StreamReader(GdsMode mode);

 private:
  friend struct detail::Access;

  explicit StreamReader(std::shared_ptr<detail::ReaderCore> core) noexcept;

  std::shared_ptr<detail::ReaderCore> core_;
};

/// A StreamReader whose reads into device memory go through GPUDirect Storage.
class GdsStreamReader final : public StreamReader {
 public:
  explicit GdsStreamReader(GdsMode mode = GdsMode::automatic) : StreamReader(mode) {}
  explicit GdsStreamReader(const std::filesystem::path& path, GdsMode mode = GdsMode::automatic)
      : StreamReader(mode) {
    open(path);
  }
};

}  // namespace ub
