#include "io/file.hpp"

#include <vector>

#include "base/hash.hpp"
#include "base/regular_file.hpp"

namespace ub::detail {

File::File(const std::filesystem::path& path, const IoSystem& system)
    : path_(path.string()), system_(system) {
  descriptor_ = open_regular_file(path_);
  size_ = status_of(descriptor_).st_size;
}

void File::read(std::span<std::byte> to, std::uint64_t offset) const {
  read(to, offset, [this](std::span<std::byte> rest, std::uint64_t at) {
    return system_.pread(descriptor_.get(), rest.data(), rest.size(), static_cast<off_t>(at));
  });
}

void File::read(std::span<std::byte> to, std::uint64_t offset, const ReadSome& read_some) const {
  while (!to.empty()) {
    const ssize_t count = read_some(to, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0 && errno == EFAULT) {
      fail(ErrorCode::invalid_argument, "the destination is no memory that can be written");
    }
    if (count < 0) fail(ErrorCode::io, "{}, at byte {}", last_system_error(), offset);
    if (count == 0) {
      check_reaches(offset + 1);
      fail(ErrorCode::io, "it gave nothing at byte {} of {}", offset, size_);
    }
    to = to.subspan(count);
    offset += count;
  }
}

void File::check_reaches(std::uint64_t end) const {
  if (const std::uint64_t now = status_of(descriptor_).st_size; now < end) {
    fail(ErrorCode::io, "it has shrunk from {} bytes to {}", size_, now);
  }
}

std::uint64_t File::fingerprint() const {
  std::vector<std::byte> end(std::min<std::uint64_t>(size_, 4096));
  read(end, 0);
  const std::uint64_t of_start = stable_hash(end);
  read(end, size_ - end.size());
  return stable_hash(end, of_start);
}

}  // namespace ub::detail
