#include "tuning_file.hpp"

#include <sys/file.h>

#include <cstdio>

#include "base/regular_file.hpp"

namespace ub::bench {
namespace {

namespace fs = std::filesystem;
using detail::FileDescriptor;
using detail::TuningTable;

/// An empty file, as mktemp makes one, is a table with no sections.
TuningTable table_at(const fs::path& path) {
  const bool is_new = !fs::exists(path) || (fs::is_regular_file(path) && fs::is_empty(path));
  return is_new ? TuningTable{} : TuningTable::load(path);
}

/// Where links lead, so that they survive the file's replacement.
fs::path target_of(const fs::path& path) {
  fs::path target = fs::weakly_canonical(fs::absolute(path));
  while (fs::is_symlink(target)) {
    target = fs::weakly_canonical(target.parent_path() / fs::read_symlink(target));
  }
  return target;
}

void require(bool succeeded, const fs::path& path) {
  if (!succeeded) detail::fail_with_errno(fmt::format("writing \"{}\"", path.c_str()));
}

}  // namespace

void check_table_file(const fs::path& path) {
  table_at(path);
  const fs::path target = target_of(path);
  require(::access(target.parent_path().c_str(), W_OK | X_OK) == 0, path);
  require(!fs::exists(target) || ::access(target.c_str(), W_OK) == 0, path);
}

void add_section(const fs::path& path, const TuningTable::Section& section) {
  const fs::path target = target_of(path);
  // Another job may be adding its own section. Some file systems have no locks.
  const FileDescriptor folder(::open(target.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  ::flock(folder.get(), LOCK_EX);
  TuningTable table = table_at(path);
  table.put(section);
  const std::string text = table.text();

  const std::string draft = fmt::format("{}.{}.new", target.c_str(), ::getpid());
  const FileDescriptor file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  require(static_cast<bool>(file), path);
  try {
    for (std::string_view rest = text; !rest.empty();) {
      const ssize_t count = ::write(file.get(), rest.data(), rest.size());
      require(count >= 0, path);
      rest.remove_prefix(count);
    }
    if (fs::exists(target)) fs::permissions(draft, fs::status(target).permissions());
    require(::fsync(file.get()) == 0 && std::rename(draft.c_str(), target.c_str()) == 0, path);
  } catch (...) {
    ::unlink(draft.c_str());
    throw;
  }
}

}  // namespace ub::bench
