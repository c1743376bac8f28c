#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "base/fork.hpp"
#include "base/host_memory.hpp"
#include "base/quantities.hpp"
#include "device/driver.hpp"
#include "device/host_accessor.hpp"
#include "device/pointers.hpp"

namespace ub::detail {
namespace {

/// A mapping of a memfd, or of anonymous memory where there is no descriptor.
class HostMemory final : public Memory {
 public:
  HostMemory(const FileDescriptor& file, std::size_t bytes) {
    set_bytes(nullptr, bytes);
    map(file);
  }
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory() override {
    fork_hooks_.reset();
    ::munmap(data(), size());
  }

  /// In place of what is there.
  void map(const FileDescriptor& file, int protection = PROT_READ | PROT_WRITE) {
    const int flags =
        (file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS) | (data() != nullptr ? MAP_FIXED : 0);
    void* address = ::mmap(data(), size(), protection, flags, file.get(), 0);
    if (address == MAP_FAILED) fail_with_errno("mapping " + format_size(size()));
    if (data() == nullptr) set_bytes(address, size());
    if (file && !fork_hooks_)
      fork_hooks_.emplace(ForkHooks::Hooks{.in_child = [this] { make_private(); }});
    exportable = {};
  }

  FileDescriptor exportable;  ///< Of this rank's own memory.

 private:
  /// Nothing that a forked child writes may reach a rank. It can go on reading its parent's memory,
  /// and finds zeros in place of a peer's.
  void make_private() const {
    const int flags = MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE | (exportable ? 0 : MAP_ANONYMOUS);
    if (::mmap(data(), size(), PROT_READ | PROT_WRITE, flags, exportable.get(), 0) == MAP_FAILED) {
      ::mprotect(data(), size(), PROT_READ);
    }
  }

  std::optional<ForkHooks> fork_hooks_;
};

/// Committing more than there is would wake the kernel's out-of-memory killer, not give an error.
void check_available(std::size_t bytes, std::size_t committed) {
  const std::size_t available = available_host_memory();
  if (bytes - committed > available) {
    fail(ErrorCode::out_of_memory, "{} were asked for, and the host has {} MiB available",
         format_size(bytes), (available + committed) >> 20);
  }
}

/// A memfd counts as a file, and growing one past the limit would kill the process with SIGXFSZ.
void check_file_size_limit(std::size_t bytes) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    fail(ErrorCode::out_of_memory,
         "{} of shared memory were asked for, and `ulimit -f` limits a file to {}",
         format_size(bytes), format_size(limit.rlim_cur));
  }
}

std::size_t in_whole_pages(std::size_t bytes) {
  return round_up(bytes, static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
}

/// A memfd, committed.
FileDescriptor create_file(std::size_t bytes) {
  check_available(bytes, 0);
  check_file_size_limit(bytes);
  FileDescriptor file(::memfd_create("userbuffers", MFD_CLOEXEC | MFD_ALLOW_SEALING),
                      "memfd_create");
  // In pieces, since a signal undoes the whole of an unfinished one.
  constexpr std::size_t piece = std::size_t{4} << 20;
  for (std::size_t done = 0; done < bytes;) {
    // Other ranks commit meanwhile.
    if (done != 0 && done % (16 * piece) == 0) check_available(bytes, done);
    const std::size_t length = std::min(piece, bytes - done);
    const int error =
        ::posix_fallocate(file.get(), static_cast<off_t>(done), static_cast<off_t>(length));
    if (error == 0) {
      done += length;
    } else if (error != EINTR) {
      errno = error;
      fail_with_errno("committing " + format_size(bytes));
    }
  }
  // A mapping whose file has shrunk would kill whoever touches it.
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) fail_with_errno("sealing a memfd");
  return file;
}

void check_peers_file(const FileDescriptor& descriptor, std::size_t bytes) {
  if (const int seals = ::fcntl(descriptor.get(), F_GET_SEALS);
      seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    fail(ErrorCode::system, "a peer's memory could shrink");
  }
  struct stat status{};
  if (::fstat(descriptor.get(), &status) != 0) fail_with_errno("fstat");
  if (std::cmp_less(status.st_size, bytes)) {
    fail(ErrorCode::system, "a peer's memory has {} bytes, not {}", status.st_size, bytes);
  }
}

/// Aligned to 256 bytes.
void* allocate_ordinary(std::size_t bytes) {
  if (bytes > std::size_t{64} << 20) check_available(bytes, 0);
  void* data = std::aligned_alloc(256, round_up(bytes, std::size_t{256}));
  if (data == nullptr) fail_with_errno("allocating " + format_size(bytes));
  return data;
}

/// From malloc, since a process can have only some 65,000 mappings.
class OrdinaryMemory final : public Memory {
 public:
  explicit OrdinaryMemory(std::size_t bytes) { set_bytes(allocate_ordinary(bytes), bytes); }
  OrdinaryMemory(const OrdinaryMemory&) = delete;
  OrdinaryMemory& operator=(const OrdinaryMemory&) = delete;
  ~OrdinaryMemory() override { std::free(data()); }
};

/// The host backend is the way out where CUDA is broken, so CUDA's errors are none of its own.
std::optional<int> known_gpu_holding(const void* pointer) {
  try {
    return gpu_holding(pointer);
  } catch (const Error&) {
    return std::nullopt;
  }
}

class HostMemoryDriver final : public MemoryDriver {
 public:
  MemoryPointer create_shared(std::size_t bytes) override {
    bytes = in_whole_pages(bytes);
    FileDescriptor file = create_file(bytes);
    auto memory = std::make_shared<HostMemory>(file, bytes);
    memory->exportable = std::move(file);
    return memory;
  }

  FileDescriptor export_shared(const Memory& memory) override {
    const int number = dynamic_cast<const HostMemory&>(memory).exportable.get();
    return {::fcntl(number, F_DUPFD_CLOEXEC, 0), "duplicating a memfd"};
  }

  MemoryPointer import_shared(const FileDescriptor& descriptor, std::size_t bytes) override {
    check_peers_file(descriptor, bytes);
    return std::make_shared<HostMemory>(descriptor, bytes);
  }

  void adopt_shared(Memory& /*memory*/) override {}

  MemoryPointer create_private(std::size_t bytes) override {
    return std::make_shared<OrdinaryMemory>(bytes);
  }

  MemoryPointer create_mailbox() override { return create_pinned(mailbox_bytes); }
  MemoryPointer create_pinned(std::size_t bytes) override {
    return std::make_shared<HostMemory>(FileDescriptor(), bytes);
  }
  MemoryPointer pin(const MemoryPointer& memory) override { return memory; }
  void on_device(const std::function<void()>& work) override { work(); }

  void write(void* destination, std::span<const std::byte> source) override {
    if (source.size() == sizeof(std::uint64_t)) {  // A flag, perhaps one that is being polled.
      WordAccess word{static_cast<std::uint64_t*>(destination)};
      std::memcpy(&word.value, source.data(), source.size());
      store_words({&word, 1});
    } else {
      std::memcpy(destination, source.data(), source.size());
    }
  }

  void fill(void* destination, std::uint32_t pattern, std::size_t bytes) override {
    std::fill_n(static_cast<std::uint32_t*>(destination), bytes / sizeof pattern, pattern);
  }

  void store_words(std::span<const WordAccess> words) override {
    for (const WordAccess& word : words) std::atomic_ref(*word.address).store(word.value);
  }

  void load_words(std::span<WordAccess> words) override {
    for (WordAccess& word : words) word.value = std::atomic_ref(*word.address).load();
  }

  SelfTest::Outcome run_self_test(const SelfTest& test) override {
    HostAccessor accessor;
    return test.run(accessor);
  }

  void check_reachable(const void* pointer, std::size_t /*bytes*/, Stream /*stream*/,
                       std::string_view argument) override {
    if (const auto gpu = known_gpu_holding(pointer)) {
      fail(ErrorCode::invalid_argument, "{} is on GPU {}, and the manager has the host backend",
           argument, *gpu);
    }
  }
};

/// A stub is anonymous memory, of which only the pages that are written take room.
class HostBackingDriver final : public BackingDriver {
 public:
  MemoryPointer reserve(std::size_t bytes) override {
    return std::make_shared<HostMemory>(FileDescriptor(), in_whole_pages(bytes));
  }
  void vacate(Memory& memory, Vacancy vacancy) override {
    dynamic_cast<HostMemory&>(memory).map(
        {}, vacancy == Vacancy::is_unmapped ? PROT_NONE : PROT_READ | PROT_WRITE);
  }
  void commit(Memory& memory) override {
    auto& range = dynamic_cast<HostMemory&>(memory);
    FileDescriptor file = create_file(range.size());
    range.map(file);
    range.exportable = std::move(file);
  }
  void import_into(Memory& memory, const FileDescriptor& descriptor) override {
    check_peers_file(descriptor, memory.size());
    dynamic_cast<HostMemory&>(memory).map(descriptor);
  }
  void while_unpinned(const Memory& /*memory*/, const std::function<void()>& change) override {
    change();
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void await_device() override {}
};

/// Host calls return when their work is done, so nothing is ever pending.
class HostStreamDriver final : public StreamDriver {
 public:
  StreamState inspect(Stream /*stream*/) noexcept override { return {}; }
  EventPointer record(Stream /*stream*/, StreamState /*state*/) override { return nullptr; }
  void wait(Stream /*stream*/, const Event& /*event*/) override {}
  void synchronize(Stream /*stream*/) override {}
  void keep_until(std::vector<EventPointer> /*events*/, std::shared_ptr<void> /*owner*/) override {}
  void keep_for_graph(Stream /*stream*/, std::shared_ptr<void> /*owner*/) override {}
};

class HostQueueDriver final : public QueueDriver {
 public:
  void* allocate(std::size_t bytes, Stream /*stream*/) override { return allocate_ordinary(bytes); }
  void free(void* data, Stream /*stream*/) override { std::free(data); }
  void fill(void* data, int value, std::size_t bytes, Stream /*stream*/) override {
    std::memset(data, value, bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    std::memmove(to, from, bytes);
  }
};

}  // namespace

Driver host_driver() {
  return {.memory = std::make_shared<HostMemoryDriver>(),
          .streams = std::make_shared<HostStreamDriver>(),
          .queue = std::make_shared<HostQueueDriver>(),
          .backing = std::make_shared<HostBackingDriver>()};
}

}  // namespace ub::detail
