#include <fcntl.h>
#include <sys/stat.h>

#include "io/reading.hpp"
#include "support/gpu.hpp"

namespace ub::test {
namespace {

using Reader = Reading;

TEST_F(Reader, WhatIsNoFileIsRefusedByItsPathAndTheOpenFileStays) {
  start(Way::host);
  const Bytes contents = random_bytes(100);
  const ScratchFile file(contents);
  ASSERT_EQ(::mkfifo((file.folder() / "pipe").c_str(), 0600), 0);
  GdsStreamReader reader(file.path());
  reader.seek(10);
  const std::size_t descriptors = open_descriptors();
  for (const auto& [name, why] :
       {std::pair{"missing", "No such file"}, {".", "a directory"}, {"pipe", "no regular file"}}) {
    const std::filesystem::path path = file.folder() / name;
    EXPECT_TRUE(fails([&] { reader.open(path); }, ErrorCode::io, {path, why}));
  }
  EXPECT_TRUE(fails([&] { reader.open(file.path().string() + '\0' + "more"); },
                    ErrorCode::invalid_argument, {file.path(), "null character"}));
  EXPECT_FALSE(std::filesystem::exists(file.folder() / "missing"));
  EXPECT_LE(open_descriptors(), descriptors);
  EXPECT_TRUE(same_bytes(read(reader, 100), slice(contents, 10, 90)));
  reader.reset();
  EXPECT_TRUE(same_bytes(read(reader, 100), contents));
}

TEST_F(Reader, OpensForReadingOnlyAndKeepsItsFileWhenThePathGoes) {
  start(Way::host);
  const ScratchFile file(random_bytes(100));
  system.pread = [](int number, void* to, std::size_t bytes, off_t offset) {
    EXPECT_EQ(::fcntl(number, F_GETFL) & O_ACCMODE, O_RDONLY);
    EXPECT_EQ(::fcntl(number, F_GETFD), FD_CLOEXEC);
    return ::pread(number, to, bytes, offset);
  };
  StreamReader reader = make_reader();
  reader.open(file.path());
  std::filesystem::remove(file.path());
  EXPECT_TRUE(same_bytes(read(reader, 100), random_bytes(100)));
}

TEST_F(Reader, WithNoOpenFileEveryCallSaysSo) {
  const ScratchFile file(Bytes(1));
  StreamReader reader(file.path());
  StreamReader moved = std::move(reader);
  EXPECT_TRUE(moved.is_open());
  moved.close();
  moved.close();
  // NOLINTNEXTLINE(bugprone-use-after-move)
  for (StreamReader* one : {&reader, &moved}) {
    EXPECT_FALSE(one->is_open());
    EXPECT_TRUE(fails([&] { one->read(nullptr, 0); }, ErrorCode::invalid_state));
    EXPECT_TRUE(fails([&] { one->reset(); }, ErrorCode::invalid_state));
    EXPECT_TRUE(fails([&] { (void)one->size(); }, ErrorCode::invalid_state));
    EXPECT_TRUE(fails([&] { (void)one->position(); }, ErrorCode::invalid_state));
  }
}

TEST_F(Reader, BadArgumentsAreRefusedAndTheCursorStays) {
  const ScratchFile file(random_bytes(10'000));
  auto managers = UserBuffersManager::create_all(1, {.backend = Backend::host});
  const Region region = managers[0].allocate(256);
  StreamReader reader(file.path());
  reader.seek(7);
  const auto refused = [&](const std::function<void()>& call, const std::string& why) {
    return fails(call, ErrorCode::invalid_argument, {file.path(), why});
  };
  EXPECT_TRUE(refused([&] { reader.seek(-8, SeekFrom::cursor); }, "before the start"));
  EXPECT_TRUE(refused([&] { reader.seek(INT64_MIN, SeekFrom::end); }, "before the start"));
  EXPECT_TRUE(refused([&] { reader.seek(INT64_MAX, SeekFrom::end); }, "past 2^63"));
  EXPECT_TRUE(refused([&] { reader.seek(0, static_cast<SeekFrom>(3)); }, "3 is no SeekFrom"));
  EXPECT_TRUE(refused([&] { reader.read(nullptr, 1); }, "null"));
  EXPECT_TRUE(refused([&] { reader.read(reinterpret_cast<void*>(64), 1); }, "no memory"));
  EXPECT_TRUE(refused([&] { reader.read(region.data(), 257); }, "past its region"));
  EXPECT_TRUE(fails([] { GdsStreamReader{static_cast<GdsMode>(9)}; }, ErrorCode::invalid_argument));
  EXPECT_EQ(reader.position(), 7U);
  EXPECT_EQ(reader.read(region), 256U);
}

TEST_F(Reader, AnErrorOfTheDiskEndsTheReadWithThePath) {
  const ScratchFile file(random_bytes(100'000));
  for (const Way way : {Way::host, Way::pretend_pinned}) {
    start(way);
    system.pread = [](int number, void* to, std::size_t bytes, off_t offset) -> ssize_t {
      errno = EIO;
      return offset == 40'960 ? -1 : ::pread(number, to, bytes, offset);
    };
    StreamReader reader = make_reader();
    reader.open(file.path());
    EXPECT_TRUE(fails([&] { read(reader, 100'000); }, ErrorCode::io,
                      {file.path(), "Input/output error", "40960"}));
    EXPECT_EQ(reader.position(), 0U);
  }
}

TEST_F(Reader, StagingIsBoundedAndOutlivesTheReaderWhileCopiesAreQueued) {
  start(Way::pretend_pinned);
  const Bytes contents = random_bytes(1 << 20);
  const ScratchFile file(contents);
  Bytes copy(contents.size());
  {
    StreamReader reader = make_reader();
    reader.open(file.path());
    for (std::size_t at = 0; at < 10'000; at += 100) reader.read(&copy[at], 100);
    reader.read(&copy[10'000], copy.size());
    EXPECT_NE(copy, contents);
  }
  pretend->synchronize({});
  EXPECT_TRUE(same_bytes(copy, contents));
  EXPECT_EQ(pretend->pinned_bytes, (system.threads + 2) * system.chunk_bytes);
}

TEST_F(Reader, ACaptureIsRefused) {
  start(Way::pretend_pinned);
  const ScratchFile file(Bytes(100));
  StreamReader reader = make_reader();
  reader.open(file.path());
  pretend->is_capturing = true;
  EXPECT_TRUE(fails([&] { read(reader, 100); }, ErrorCode::invalid_argument, {"captured"}));
}

TEST_F(Reader, ARealCaptureIsRefusedAndStaysValid_cuda) {
  start(Way::cuda_pinned);
  if (IsSkipped()) return;
  const ScratchFile file(Bytes(100));
  StreamReader reader(file.path());
  const std::shared_ptr<void> memory = rank->ordinary(100);
  Bytes host(100);
  const gpu::Graph graph = gpu::capture(rank->stream(), [&] {
    for (void* to : {memory.get(), static_cast<void*>(host.data())}) {
      EXPECT_TRUE(fails([&] { reader.read(to, 100, rank->stream()); }, ErrorCode::invalid_argument,
                        {"captured"}));
    }
    gpu::fill(memory.get(), 1, 100, rank->stream());
  });
  graph(rank->stream());
  EXPECT_TRUE(same_bytes(rank->download(memory.get(), 100), Bytes(100, std::byte{1})));
}

TEST_F(Reader, AReadIntoHostMemoryWaitsForTheStream_cuda) {
  start(Way::cuda_pinned);
  if (IsSkipped()) return;
  const ScratchFile file(Bytes(100));
  Bytes host(100);
  rank->delay(50ms);
  StreamReader(file.path()).read(host.data(), host.size(), rank->stream());
  EXPECT_TRUE(gpu::is_idle(rank->stream()));
}

TEST_F(Reader, ARegionIsNotReusedBeforeItsCopiesOnAnotherStream_cuda) {
  start(Way::cuda_pinned);
  if (IsSkipped()) return;
  const ScratchFile file(Bytes(1 << 20));
  auto manager = rank->manager(1 << 20);
  rank->delay(200ms, 1);
  StreamReader(file.path()).read(manager.allocate(1 << 20, rank->stream()), rank->stream(1));
  const Region next = manager.allocate(1 << 20, rank->stream());
  gpu::fill(next.data(), 1, next.size(), rank->stream());
  gpu::synchronize(rank->stream(1));
  EXPECT_TRUE(same_bytes(rank->download(next.data(), next.size()), Bytes(1 << 20, std::byte{1})));
}

TEST_F(Reader, WithoutAGpuCuFileCannotBeRequired) {
  if (gpu::count() != 0) GTEST_SKIP() << "there is a GPU";
  const ScratchFile file(Bytes(100));
  EXPECT_TRUE(fails([&] { GdsStreamReader(file.path(), GdsMode::required); },
                    ErrorCode::unsupported, {file.path()}));
}

}  // namespace
}  // namespace ub::test
