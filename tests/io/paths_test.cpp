// What holds on every path.

#include <fcntl.h>

#include <algorithm>
#include <thread>

#include "io/reading.hpp"

namespace ub::test {
namespace {

class EveryPath : public Reading, public testing::WithParamInterface<Way> {
 protected:
  void SetUp() override { start(GetParam()); }

  [[nodiscard]] StreamReader reader_of(const ScratchFile& file) const {
    StreamReader reader = make_reader();
    reader.open(file.path());
    return reader;
  }
};

constexpr std::array way_names{"host", "pretend_pinned", "pretend_cufile", "cuda_pinned",
                               "cuda_cufile"};
INSTANTIATE_TEST_SUITE_P(, EveryPath,
                         testing::Values(Way::host, Way::pretend_pinned, Way::pretend_cufile,
                                         Way::cuda_pinned, Way::cuda_cufile),
                         [](const auto& instance) { return way_names[instance.index]; });

/// What the system itself gives.
Bytes plain_read(const detail::FileDescriptor& file, std::size_t bytes) {
  Bytes data(bytes);
  data.resize(::pread(file.get(), data.data(), bytes, ::lseek(file.get(), 0, SEEK_CUR)));
  ::lseek(file.get(), std::ssize(data), SEEK_CUR);
  return data;
}

TEST_P(EveryPath, AnySequenceOfSeeksAndReadsGivesWhatPreadDoes) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937_64 random(seed);
    const auto up_to = [&](int bits) { return random() % (1ULL << random() % (bits + 1)); };
    const ScratchFile file(random_bytes(seed == 0 ? 0 : random() % 200'000, seed));
    const detail::FileDescriptor plain(::open(file.path().c_str(), O_RDONLY), "open");
    StreamReader reader = reader_of(file);
    for (int step = 0; step < 80; ++step) {
      SCOPED_TRACE(fmt::format("seed {}, step {}", seed, step));
      if (random() % 2 == 0) {
        const std::size_t bytes = up_to(18);
        ASSERT_TRUE(same_bytes(read(reader, bytes, random() % 3), plain_read(plain, bytes)));
      } else {
        const auto from = static_cast<int>(random() % 3);
        const auto offset =
            static_cast<std::int64_t>(up_to(18)) * (random() % 3 == 0 ? 1 : 1 - from);
        const bool is_refused =
            error_from([&] { reader.seek(offset, static_cast<SeekFrom>(from)); }).has_value();
        ASSERT_EQ(is_refused, ::lseek(plain.get(), offset, from) < 0);
      }
      ASSERT_EQ(reader.position(), ::lseek(plain.get(), 0, SEEK_CUR));
    }
  }
}

TEST_P(EveryPath, AReadOnlyFileIsReadAtOddOffsetsAndAcrossItsEndAndThePathIsReported) {
  const Bytes contents = random_bytes(12'305);
  const ScratchFile file(contents);
  std::filesystem::permissions(file.path(), std::filesystem::perms::owner_read);
  StreamReader reader = reader_of(file);
  EXPECT_EQ(reader.size(), contents.size());
  EXPECT_EQ(reader.last_read().path, ReadPath::none);
  for (const std::int64_t offset : {0, 1, 8, 4095, 12'304}) {
    reader.seek(offset);
    EXPECT_TRUE(same_bytes(read(reader, 12'305), slice(contents, offset, 12'305 - offset)));
    EXPECT_TRUE(read(reader, 1).empty());
  }
  const ReadReport report = reader.last_read();
  EXPECT_FALSE(report.reason.empty());
  if (mode == GdsMode::required) {
    EXPECT_GE(report.path, ReadPath::cufile_direct);
  } else {
    EXPECT_EQ(report.path, GetParam() == Way::host ? ReadPath::host : ReadPath::pinned);
  }
}

TEST_P(EveryPath, OffsetsPastFourGibibytesAreWhole) {
  constexpr std::int64_t far = (std::int64_t{1} << 32) - 5000;
  const Bytes contents = random_bytes(20'000);
  const ScratchFile file(random_bytes(20'000, 1));
  file.write_at(far, contents);
  StreamReader reader = reader_of(file);
  EXPECT_EQ(reader.seek(-20'000, SeekFrom::end), far);
  EXPECT_TRUE(same_bytes(read(reader, 30'000), contents));
  reader.seek(far + 5001);
  EXPECT_TRUE(same_bytes(read(reader, 100), slice(contents, 5001, 100)));
}

TEST_P(EveryPath, AFileThatShrinksIsAnErrorAndTheCursorStays) {
  const Bytes contents = random_bytes(100'000);
  const ScratchFile file(contents);
  StreamReader reader = reader_of(file);
  reader.seek(10);
  for (const std::size_t size : {99'999, 50'000}) {
    std::filesystem::resize_file(file.path(), size);
    EXPECT_TRUE(fails([&] { read(reader, 100'000); }, ErrorCode::io,
                      {file.path(), fmt::format("shrunk from 100000 bytes to {}", size)}));
  }
  EXPECT_TRUE(same_bytes(read(reader, 40'000), slice(contents, 10, 40'000)));
}

TEST_P(EveryPath, ProgressRisesToTheCountOnTheCallersThreadAndMayEndTheRead) {
  const Bytes contents = random_bytes(200'001);
  const ScratchFile file(contents);
  StreamReader reader = reader_of(file);
  reader.set_progress_callback([](auto, auto) { throw Error(ErrorCode::aborted, "enough"); });
  EXPECT_STREQ(error_from([&] { read(reader, 300'000); }).value_or(Error(ErrorCode::io, "")).what(),
               "enough");

  std::vector<std::size_t> seen;
  reader.set_progress_callback([&, caller = std::this_thread::get_id()](auto done, auto total) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(total, contents.size());
    seen.push_back(done);
  });
  EXPECT_TRUE(same_bytes(read(reader, 300'000), contents));
  ASSERT_GT(seen.size(), 2U);
  EXPECT_EQ(std::ranges::adjacent_find(seen, std::greater_equal()), seen.end());
  EXPECT_EQ(seen.back(), contents.size());
}

TEST_P(EveryPath, TwoReadersOfOneFileDoNotDisturbEachOtherAndLeakNoDescriptor) {
  const Bytes contents = random_bytes(50'000);
  const ScratchFile file(contents);
  StreamReader first = reader_of(file);
  EXPECT_TRUE(same_bytes(read(first, 100), slice(contents, 0, 100)));
  const std::size_t descriptors = open_descriptors();
  for (int round = 1; round < 4; ++round) {
    StreamReader second = reader_of(file);
    EXPECT_TRUE(same_bytes(read(second, 50'000), contents));
    second.open(file.path());
    if (round == 2) second.close();
    EXPECT_TRUE(same_bytes(read(first, 100), slice(contents, 100UL * round, 100)));
  }
  EXPECT_LE(open_descriptors(), descriptors);
}

}  // namespace
}  // namespace ub::test
