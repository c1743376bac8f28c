#include <array>
#include <chrono>
#include <cstring>
#include <new>

#include "platform.hpp"

namespace ub::bench {
namespace {

class HostPlatform final : public Platform {
 public:
  [[nodiscard]] Stream stream() const override { return {}; }
  [[nodiscard]] detail::Equipment equipment() const override { return {}; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    constexpr std::align_val_t page{4096};
    return {operator new(bytes, page), [](void* data) { operator delete(data, page); }};
  }

  void* allocate_pooled(std::size_t bytes) override { return operator new(bytes); }
  void free_pooled(void* data) override { operator delete(data); }

  void upload(void* to, std::span<const std::byte> from) override {
    copy(to, from.data(), from.size());
  }
  void download(std::span<std::byte> to, const void* from) override {
    copy(to.data(), from, to.size());
  }
  void poison(void* data, std::size_t bytes) override { std::memset(data, 0x7f, bytes); }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void small_kernel() override { poison(page_.data(), page_.size()); }

  Work capture(const Work& work) override { return work; }
  std::size_t used_device_bytes() override { return 0; }

  std::vector<double> time(const Work& batch, int samples, bool /*as_graph*/, const Work& line_up,
                           const Work& on_progress) override {
    std::vector<double> times(samples);
    line_up();
    for (double& time : times) {
      const auto start = std::chrono::steady_clock::now();
      batch();
      time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                 .count();
      on_progress();
    }
    return times;
  }

  void drain() noexcept override {}

 private:
  std::array<std::byte, 4096> page_{};
};

}  // namespace

std::unique_ptr<Platform> host_platform() { return std::make_unique<HostPlatform>(); }

}  // namespace ub::bench
