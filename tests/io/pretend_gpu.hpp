#pragma once

#include <cstring>
#include <deque>

#include "io/system.hpp"

namespace ub::test {

/// Host memory with one stream, whose work runs as late as it may: when someone waits for it. So a
/// buffer that is reused too soon, or a write that jumps the queue, gives wrong bytes.
class PretendGpu final : public detail::StreamDriver,
                         public detail::QueueDriver,
                         public detail::MemoryDriver {
 public:
  /// In the system that this gives, all memory is that of `gpu`.
  static detail::IoSystem behind(const std::shared_ptr<PretendGpu>& gpu, detail::IoSystem system) {
    system.gpu_holding = [](const void* /*pointer*/) { return 0; };
    system.open_gpu = [gpu](int /*ordinal*/) { return detail::Driver{gpu, gpu, gpu, 0}; };
    return system;
  }

  std::size_t pinned_bytes = 0;  ///< Ever.
  bool is_capturing = false;

  detail::StreamState inspect(Stream /*stream*/) noexcept override {
    using Mode = detail::StreamState::Mode;
    return {is_capturing ? Mode::capturing : Mode::eager};
  }
  detail::EventPointer record(Stream /*stream*/, detail::StreamState /*state*/) override {
    return std::make_shared<Point>(*this, done_ + work_.size());
  }
  void synchronize(Stream /*stream*/) override {
    while (!work_.empty()) step();
  }
  void keep_until(std::vector<detail::EventPointer> /*events*/,
                  std::shared_ptr<void> owner) override {
    work_.emplace_back([owner] {});
  }
  void fill(void* data, int value, std::size_t bytes, Stream /*stream*/) override {
    work_.emplace_back([=] { std::memset(data, value, bytes); });
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) override {
    work_.emplace_back([=] { std::memcpy(to, from, bytes); });
  }
  detail::MemoryPointer create_pinned(std::size_t bytes) override {
    pinned_bytes += bytes;
    return detail::host_driver().memory->create_pinned(bytes);
  }
  void on_device(const std::function<void()>& work) override { work(); }
  void check_reachable(const void* /*pointer*/, std::size_t /*bytes*/, Stream /*stream*/,
                       std::string_view /*argument*/) override {}

  [[noreturn]] static void unused() { throw std::logic_error("a reader has no use for this"); }
  void wait(Stream /*stream*/, const detail::Event& /*event*/) override { unused(); }
  void keep_for_graph(Stream /*stream*/, std::shared_ptr<void> /*owner*/) override { unused(); }
  void* allocate(std::size_t /*bytes*/, Stream /*stream*/) override { unused(); }
  void free(void* /*data*/, Stream /*stream*/) override { unused(); }
  detail::MemoryPointer create_shared(std::size_t /*bytes*/) override { unused(); }
  detail::MemoryPointer pin(const detail::MemoryPointer& /*memory*/) override { unused(); }
  detail::SelfTest::Outcome run_self_test(const detail::SelfTest& /*test*/) override { unused(); }
  detail::FileDescriptor export_shared(const detail::Memory& /*memory*/) override { unused(); }
  detail::MemoryPointer import_shared(const detail::FileDescriptor& /*descriptor*/,
                                      std::size_t /*bytes*/) override {
    unused();
  }
  void adopt_shared(detail::Memory& /*memory*/) override { unused(); }
  detail::MemoryPointer create_private(std::size_t /*bytes*/) override { unused(); }
  detail::MemoryPointer create_mailbox() override { unused(); }
  void write(void* /*to*/, std::span<const std::byte> /*from*/) override { unused(); }
  void fill(void* /*to*/, std::uint32_t /*pattern*/, std::size_t /*bytes*/) override { unused(); }
  void store_words(std::span<const detail::WordAccess> /*words*/) override { unused(); }
  void load_words(std::span<detail::WordAccess> /*words*/) override { unused(); }

 private:
  /// Asking whether it is done lets one piece of work run.
  struct Point final : detail::Event {
    Point(PretendGpu& owner, std::size_t position) : gpu(owner), place(position) {}
    [[nodiscard]] bool done() const override {
      if (gpu.done_ >= place) return true;
      gpu.step();
      return false;
    }
    PretendGpu& gpu;
    std::size_t place;
  };

  void step() {
    work_.front()();
    work_.pop_front();
    ++done_;
  }

  std::deque<std::function<void()>> work_;
  std::size_t done_ = 0;
};

}  // namespace ub::test
