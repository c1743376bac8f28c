#include "io/source.hpp"

#include "memory/directory.hpp"
#include "memory/heap.hpp"

namespace ub::detail {
namespace {

/// cuFile has threads of its own for a read of this many chunks.
constexpr std::size_t chunks_per_direct_read = 16;

}  // namespace

Source::Source(const std::filesystem::path& path, GdsMode mode, IoSystem system)
    : system_(std::move(system)), mode_(mode), file_(path, system_) {
  if (mode == GdsMode::off) why_not_direct_ = "this reader does not use cuFile";
  if (mode == GdsMode::required) direct_ = open_direct(file_, system_);
}

void Source::read(std::span<std::byte> to, std::uint64_t offset, Stream stream,
                  const OnProgress& on_progress) {
  if (to.empty()) return;
  if (to.data() == nullptr) fail(ErrorCode::invalid_argument, "the destination is null");
  const auto heap = heap_holding(to.data());
  if (heap) (void)heap->locate(to.data(), to.size(), "the destination");
  const Transfer transfer{file_, offset, to, [&](std::size_t done) {
                            // A cut within a page reads as zeros, and a direct read may not notice.
                            if (done == to.size()) file_.check_reaches(offset + done);
                            on_progress(done);
                          }};
  if (const auto gpu = system_.gpu_holding(to.data())) {
    return read_to_gpu(*gpu, heap, transfer, stream);
  }
  if (!heap) wait_to_write(to.data(), stream);  // The host backend ignores streams.
  report_ = {ReadPath::host, "the destination is host memory"};
  read_to_host(system_, transfer);
}

void Source::read_to_gpu(int gpu, const std::shared_ptr<Heap>& heap, const Transfer& transfer,
                         Stream stream) {
  if (!staging_ || staging_->gpu().device != gpu)
    staging_ = std::make_unique<Staging>(system_, system_.open_gpu(gpu));
  const Driver& driver = staging_->gpu();
  const StreamState state = usable_state(*driver.streams, stream);
  if (state.mode == StreamState::Mode::capturing) {
    fail(ErrorCode::invalid_argument, "a read cannot be captured");
  }
  driver.memory->check_reachable(transfer.to.data(), transfer.to.size(), stream, "the destination");

  const std::size_t done = why_not_direct_.empty() ? read_directly(driver, transfer, stream) : 0;
  if (done == transfer.to.size()) return;
  report_ = {ReadPath::pinned, why_not_direct_};
  staging_->read({file_, transfer.offset + done, transfer.to.subspan(done),
                  [&](std::size_t more) { transfer.on_progress(done + more); }},
                 stream, state, [&](const auto& copied) {
                   if (heap) heap->mark_work(transfer.to.data(), {stream, state}, copied);
                 });
}

std::size_t Source::read_directly(const Driver& gpu, const Transfer& transfer, Stream stream) {
  const auto on_gpu = [&](const std::function<void()>& work) {
    return try_cufile([&] { gpu.memory->on_device(work); });
  };
  if (!direct_ && !on_gpu([&] { direct_ = open_direct(file_, system_); })) return 0;
  report_ = direct_->report();
  gpu.streams->synchronize(stream);
  std::size_t done = 0;
  while (done < transfer.to.size()) {
    const auto rest = transfer.to.subspan(done);
    const auto part =
        rest.first(std::min(rest.size(), chunks_per_direct_read * system_.chunk_bytes));
    if (!on_gpu([&] { direct_->read(part, transfer.offset + done); })) break;
    done += part.size();
    transfer.on_progress(done);
  }
  return done;
}

// Where the file itself is at fault, the plain read that follows says so.
bool Source::try_cufile(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (mode_ == GdsMode::required) throw;
    why_not_direct_ = error.code() == ErrorCode::unsupported
                          ? error.what()
                          : fmt::format("a read failed in cuFile: {}", error.what());
    direct_.reset();
    return false;
  }
}

}  // namespace ub::detail
