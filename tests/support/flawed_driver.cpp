#include "support/flawed_driver.hpp"

#include <thread>
#include <utility>
#include <vector>

#include "device/host_accessor.hpp"
#include "manager/access.hpp"
#include "manager/manager_core.hpp"
#include "support/worlds.hpp"

namespace ub::test {
namespace {

using detail::FileDescriptor;
using detail::Memory;
using detail::MemoryPointer;
using detail::SelfTest;
using detail::WordAccess;

/// A link that keeps stores back: all of them until its end, or data until the next round's.
class SlowLink : public detail::HostAccessor {
 public:
  explicit SlowLink(bool lets_flags_pass) : lets_flags_pass_(lets_flags_pass) {}
  SlowLink(const SlowLink&) = delete;
  SlowLink& operator=(const SlowLink&) = delete;
  ~SlowLink() { flush(); }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): the self-test knows its link's type
  void store(Word* word, Word value) {
    if (std::exchange(has_flagged_, false)) flush();
    held_.emplace_back(word, value);
  }
  void release(Word* word, Word value) {
    if (!lets_flags_pass_) return store(word, value);
    HostAccessor::release(word, value);
    has_flagged_ = true;
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  void flush() {
    if (lets_flags_pass_) std::this_thread::sleep_for(50ms);
    for (const auto& [word, value] : std::exchange(held_, {})) HostAccessor::release(word, value);
  }

  bool lets_flags_pass_;
  bool has_flagged_ = false;
  std::vector<std::pair<Word*, Word>> held_;  ///< In their order.
};

class FlawedDriver final : public detail::MemoryDriver {
 public:
  FlawedDriver(std::shared_ptr<MemoryDriver> real, const Flaw& flaw)
      : real_(std::move(real)), flaw_(flaw) {}

  MemoryPointer create_shared(std::size_t bytes) override {
    fail_if(Flaw::create);
    return real_->create_shared(bytes);
  }
  FileDescriptor export_shared(const Memory& memory) override {
    fail_if(Flaw::share);
    return real_->export_shared(memory);
  }
  MemoryPointer import_shared(const FileDescriptor& descriptor, std::size_t bytes) override {
    fail_to_map();
    if (flaw_ == Flaw::private_mapping) return real_->create_shared(bytes);
    return real_->import_shared(descriptor, bytes);
  }
  // Threads neither export nor import, so each of those flaws shows here.
  void adopt_shared(Memory& memory) override {
    fail_if(Flaw::share);
    fail_to_map();
    are_threads_ = true;
    real_->adopt_shared(memory);
  }
  MemoryPointer pin(const MemoryPointer& memory) override {
    fail_if(Flaw::pin);
    fail_if(Flaw::create);
    if (flaw_ == Flaw::no_path_at_all) throw Error(ErrorCode::system, "operation not supported");
    uses_host_memory_ = true;
    return real_->pin(memory);
  }
  void store_words(std::span<const WordAccess> words) override {
    if (flaw_ != Flaw::private_mapping || !are_threads_ || uses_host_memory_)
      real_->store_words(words);
  }
  SelfTest::Outcome run_self_test(const SelfTest& test) override {
    if (flaw_ == Flaw::late_self_test && ++self_tests_ <= 2)
      std::this_thread::sleep_for(std::chrono::nanoseconds(2 * test.deadline_nanoseconds));
    if (uses_host_memory_ || (flaw_ != Flaw::late_stores && flaw_ != Flaw::flags_overtake))
      return real_->run_self_test(test);
    SlowLink link(flaw_ == Flaw::flags_overtake);
    return test.run(link);
  }
  void fill(void* destination, std::uint32_t pattern, std::size_t bytes) override {
    if (flaw_ == Flaw::late_clearing) std::this_thread::sleep_for(200ms);
    real_->fill(destination, pattern, bytes);
  }
  void write(void* destination, std::span<const std::byte> source) override {
    if (flaw_ == Flaw::late_clearing) std::this_thread::sleep_for(200ms);
    if (flaw_ == Flaw::stuck) is_stuck.wait(true);
    fail_if(Flaw::dead);
    real_->write(destination, source);
  }

  MemoryPointer create_private(std::size_t bytes) override { return real_->create_private(bytes); }
  MemoryPointer create_mailbox() override { return real_->create_mailbox(); }
  MemoryPointer create_pinned(std::size_t bytes) override {
    fail_if(Flaw::pin);
    return real_->create_pinned(bytes);
  }
  void on_device(const std::function<void()>& work) override { real_->on_device(work); }
  void load_words(std::span<WordAccess> words) override {
    fail_if(Flaw::dead);
    real_->load_words(words);
  }
  void check_reachable(const void* pointer, std::size_t bytes, Stream stream,
                       std::string_view name) override {
    real_->check_reachable(pointer, bytes, stream, name);
  }

 private:
  void fail_if(Flaw flaw) const {
    if (flaw_ == flaw) throw Error(ErrorCode::out_of_memory, "a planted failure");
  }

  void fail_to_map() const {
    fail_if(Flaw::map);
    // What check_cuda makes of the driver's refusal.
    if (flaw_ == Flaw::no_path || flaw_ == Flaw::no_path_at_all)
      throw Error(ErrorCode::system, "invalid device ordinal");
  }

  std::shared_ptr<MemoryDriver> real_;
  const Flaw& flaw_;
  bool are_threads_ = false;
  bool uses_host_memory_ = false;  ///< The flaws of the path between GPUs then do not show.
  int self_tests_ = 0;
};

/// Its new memory holds old flags, and not zeros.
class FlawedBackingDriver final : public detail::BackingDriver {
 public:
  FlawedBackingDriver(const detail::Driver& real, const Flaw& flaw)
      : real_(real.backing), memory_(real.memory), flaw_(flaw) {}

  void commit(Memory& memory) override {
    use_one_up();
    real_->commit(memory);
    memory_->fill(memory.data(), 1, memory.size());
  }
  void import_into(Memory& memory, const FileDescriptor& descriptor) override {
    use_one_up();
    real_->import_into(memory, descriptor);
  }
  void while_unpinned(const Memory& memory, const std::function<void()>& change) override {
    real_->while_unpinned(memory, [&] {
      use_one_up();
      change();
    });
  }
  void vacate(Memory& memory, detail::Vacancy vacancy) override {
    const bool is_slow = flaw_ == Flaw::slow_backing;
    if (is_slow) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    real_->vacate(memory, vacancy);
    if (is_slow && vacancy == detail::Vacancy::is_stubbed) ++slowly_stubbed;
  }

  MemoryPointer reserve(std::size_t bytes) override { return real_->reserve(bytes); }
  void copy(void* to, const void* from, std::size_t bytes) override {
    real_->copy(to, from, bytes);
  }
  void await_device() override { real_->await_device(); }

 private:
  void use_one_up() const {
    if ((flaw_ == Flaw::backing || flaw_ == Flaw::slow_backing) && backings_left-- == 0)
      throw Error(ErrorCode::out_of_memory, "a planted failure");
  }

  std::shared_ptr<BackingDriver> real_;
  std::shared_ptr<detail::MemoryDriver> memory_;
  const Flaw& flaw_;
};

}  // namespace

UserBuffersManager flawed_manager(const Rank& rank, const Flaw& flaw,
                                  std::optional<Mapping> mapping, Network network) {
  ManagerOptions options = rank.options();
  if (mapping) options.mapping = mapping;
  options.network = network;
  options.log = LogLevel::off;
  detail::Machine machine;
  if (rank.is_last()) {
    machine.open = [&](const detail::Placement& placement) {
      detail::Driver driver = detail::Machine().open(placement);
      driver.backing = std::make_shared<FlawedBackingDriver>(driver, flaw);
      driver.memory = std::make_shared<FlawedDriver>(driver.memory, flaw);
      return driver;
    };
  }
  return detail::Access::wrap<UserBuffersManager>(
      std::make_shared<detail::ManagerCore>(rank.bootstrap(), options, machine));
}

void expect_working(const Rank& rank, UserBuffersManager& manager) {
  Communicator comm(manager);
  EXPECT_TRUE(Trial(rank, manager, {few}).run(comm));
  EXPECT_TRUE(Trial(rank, manager, {many}).run(comm));
}

}  // namespace ub::test
