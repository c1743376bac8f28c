#include "io/reading.hpp"

#include <algorithm>
#include <atomic>

#include "config.hpp"
#include "support/gpu.hpp"

#if UB_WITH_CUFILE
#include "io/fake_cufile.hpp"
#endif

namespace ub::test {

detail::IoSystem awkward_system() {
  return {.chunk_bytes = 4096,
          .threads = 3,
          .pread = [](int file, void* to, std::size_t bytes, off_t offset) -> ssize_t {
            static std::atomic<unsigned> calls = 0;
            const unsigned call = ++calls;
            errno = EINTR;
            if (call % 7 == 0) return -1;
            return ::pread(file, to, call % 3 == 0 ? (bytes + 1) / 2 : bytes, offset);
          }};
}

void Reading::start(Way way) {
  const bool on_gpu = way == Way::cuda_pinned || way == Way::cuda_cufile;
  if (on_gpu && gpu::count() == 0) GTEST_SKIP() << "no GPU";
  rank.emplace(World{on_gpu ? Backend::cuda : Backend::host, 1}, 0,
               [] { return thread_bootstraps(1)[0]; });
  if (!on_gpu && way != Way::host) {
    pretend = std::make_shared<PretendGpu>();
    system = PretendGpu::behind(pretend, system);
  }
  if (way != Way::pretend_cufile && way != Way::cuda_cufile) return;
  mode = GdsMode::required;
#if UB_WITH_CUFILE
  FakeCuFile::reset();
  if (!on_gpu) system.cufile = FakeCuFile::api();
#endif
  const ScratchFile file(Bytes(1));
  const auto error = error_from([&] { make_reader().open(file.path()); });
  if (error && system.cufile == nullptr) GTEST_SKIP() << error->what();
}

Bytes Reading::read(StreamReader& reader, std::size_t bytes, std::size_t shift) const {
  constexpr int filler = 0xa5;
  const std::size_t room = shift + bytes + 64;
  const std::shared_ptr<void> memory = rank->ordinary(room);
  const std::shared_ptr<void> finish(nullptr, [this](void* /*unused*/) {
    if (pretend) pretend->synchronize({});
    if (rank->on_gpu()) gpu::synchronize(rank->stream());
  });
  auto* start = static_cast<std::byte*>(memory.get());
  if (pretend) {
    pretend->fill(start, filler, room, {});
  } else if (rank->on_gpu()) {
    rank->delay(1ms);
    gpu::fill(start, filler, room, rank->stream());
  } else {
    std::memset(start, filler, room);
  }
  const std::size_t count = reader.read(start + shift, bytes, rank->stream());
  if (pretend) pretend->synchronize({});
  const Bytes all = rank->download(start, room);
  EXPECT_TRUE(same_bytes(slice(all, 0, shift), Bytes(shift, std::byte{filler})));
  const std::size_t after = room - shift - count;
  EXPECT_TRUE(same_bytes(slice(all, shift + count, after), Bytes(after, std::byte{filler})));
  return slice(all, shift, count);
}

}  // namespace ub::test
