#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "base/fail.hpp"
#include "support/reference.hpp"

namespace ub::test {

/// The same for the same arguments, and with no period.
inline Bytes random_bytes(std::size_t size, std::uint64_t seed = 0) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

/// A file in a folder of its own under TMPDIR, which both go with it.
class ScratchFile {
 public:
  explicit ScratchFile(const Bytes& contents, const std::string& name = "wéights 模型.bin") {
    std::string folder = std::filesystem::temp_directory_path() / "userbuffers-XXXXXX";
    if (::mkdtemp(folder.data()) == nullptr) detail::fail_with_errno("mkdtemp");
    path_ = std::filesystem::path(folder) / name;
    std::ofstream(path_).flush();
    write_at(0, contents);
  }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() {
    std::error_code ignored;
    std::filesystem::remove_all(folder(), ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path folder() const { return path_.parent_path(); }

  void write_at(std::int64_t offset, const Bytes& contents) const {
    std::fstream(path_).seekp(offset).write(reinterpret_cast<const char*>(contents.data()),
                                            std::ssize(contents));
  }

 private:
  std::filesystem::path path_;
};

}  // namespace ub::test
