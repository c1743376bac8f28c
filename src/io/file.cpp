#include "io/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <vector>

namespace ub::detail {
namespace {

std::string last_system_error() { return std::generic_category().message(errno); }

struct stat status_of(const FileDescriptor& descriptor) {
  struct stat status{};
  if (::fstat(descriptor.get(), &status) != 0) fail(ErrorCode::io, "{}", last_system_error());
  return status;
}

}  // namespace

File::File(const std::filesystem::path& path, const IoSystem& system)
    : path_(path.string()), system_(system) {
  if (path_.find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_argument, "the path goes on after a null character");
  }
  // Opening a pipe would otherwise wait for a writer.
  descriptor_ = FileDescriptor(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  if (!descriptor_) fail(ErrorCode::io, "{}", last_system_error());
  const struct stat status = status_of(descriptor_);
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorCode::io, "it is {}", S_ISDIR(status.st_mode) ? "a directory" : "no regular file");
  }
  ::fcntl(descriptor_.get(), F_SETFL, 0);
  size_ = status.st_size;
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
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, which is the same in every build.
  for (const std::uint64_t offset : {std::uint64_t{0}, size_ - end.size()}) {
    read(end, offset);
    for (const std::byte byte : end)
      hash = (hash ^ static_cast<std::uint8_t>(byte)) * 0x100000001b3;
  }
  return hash;
}

}  // namespace ub::detail
