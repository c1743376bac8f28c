#include "manager/manager_core.hpp"

#include <algorithm>
#include <array>

#include "base/arithmetic.hpp"
#include "base/asleep.hpp"
#include "base/fail.hpp"
#include "base/fixed_text.hpp"
#include "base/identity.hpp"
#include "base/names.hpp"
#include "base/quantities.hpp"
#include "manager/access.hpp"
#include "manager/roll_call.hpp"
#include "memory/directory.hpp"

namespace ub::detail {
namespace {

/// Two tables are the same if their limits are, wherever they lie.
struct TableName {
  std::uint64_t checksum;
  FixedText<224> path;

  bool operator==(const TableName& other) const { return checksum == other.checksum; }
  [[nodiscard]] std::string str() const {
    return path.str().empty()
               ? "none"
               : fmt::format("\"{}\" with the checksum {:016x}", path.str(), checksum);
  }
};

}  // namespace

ManagerCore::ManagerCore(const Bootstrap& bootstrap, const ManagerOptions& options,
                         const Machine& machine)
    : group_(bootstrap, setup_timeout(options)) {
  Wiring::Preferences preferences = agree_on_settings(options, Access::is_nccl(bootstrap));
  preferences.nccl = machine.nccl;
  placement_ = place_rank(group_, settings_, log(), machine.survey);
  manager_ids_ = group_.gather("opening its device", [&] {
    open_device(machine);
    return random_word();
  });
  group_id_ = manager_ids_.front();
  wiring_ = std::make_unique<Wiring>(group_, placement_, driver_, preferences, log());
  reserve(settings_.heap_size);
  std::shared_ptr<Attendance> roll_call;
  group_.agree("listening for its peers", [&] {
    roll_call = listen();
    make_registry();
    open_offers();
  });
  group_.take_attendance(std::move(roll_call));
  log().info(describe());
}

void ManagerCore::open_device(const Machine& machine) {
  driver_ = machine.open(placement_);
  heap_ = make_fork_safe<Heap>(driver_);
  failure_ = make_fork_safe<ManagerFailure>(driver_.memory->create_mailbox());
  table_ = driver_.memory->create_table(sizeof(SegmentTable));
  driver_.memory->fill(table_->data(), 0, sizeof(SegmentTable));
  add_overhead(sizeof(SegmentTable));
}

std::shared_ptr<Attendance> ManagerCore::listen() {
  const auto roll_call = std::make_shared<RollCall>(group_, links(), failure_);
  links().add_listener(roll_call);
  member_gather_ = std::make_shared<MemberGather>(group_, links(), roll_call);
  links().add_listener(member_gather_);
  return roll_call;
}

void ManagerCore::make_registry() {
  if (!driver_.ipc || world_size() == 1 || nodes().are_several() || is_pinned()) return;
  registry_ = std::make_shared<Registry>(driver_, table_, nodes().local_index_of(rank()), failure_);
  peer_allocations_ = std::make_unique<PeerAllocations>(driver_.streams);
}

void ManagerCore::open_offers() {
  if (!registry_) return;
  const std::scoped_lock lock(offers_mutex_);
  offers_ = std::make_unique<Offers>(links(), nodes(), driver_, segment_table(), log());
  registry_->set_withdrawer(offers_->withdrawer());
}

void ManagerCore::close_offers() {
  const std::scoped_lock lock(offers_mutex_);
  offers_.reset();
}

bool ManagerCore::offer(const KnownAllocationPointer& known, Offers::By by) {
  const std::scoped_lock lock(offers_mutex_);
  if (!offers_) fail(ErrorCode::invalid_state, "the manager is asleep or recovering");
  return offers_->offer(known, by);
}

void ManagerCore::read_settings(const ManagerOptions& options) {
  settings_ = resolve_settings(options);
  static std::atomic<bool> warned = false;
  if (settings_.log != LogLevel::off && !warned.exchange(true)) {
    for (const std::string& warning : misspelt_variables()) log().warn(warning);
  }
  if (!settings_.tuning_table.empty()) tuning_table_ = TuningTable::load(settings_.tuning_table);
}

Wiring::Preferences ManagerCore::agree_on_settings(const ManagerOptions& options,
                                                   bool has_nccl_bootstrap) {
  struct Choices {
    Algorithm algorithm;
    Mapping mapping;
    Network network;
    bool has_nccl_bootstrap;
    TableName table;
  };
  const auto all = group_.gather("reading its settings", [&] {
    read_settings(options);
    return Choices{settings_.algorithm,
                   settings_.mapping,
                   settings_.network,
                   has_nccl_bootstrap,
                   {tuning_table_.checksum(), decltype(TableName::path)(settings_.tuning_table)}};
  });
  check_alike("algorithm", all, &Choices::algorithm);
  check_alike("mapping", all, &Choices::mapping);
  check_alike("network", all, &Choices::network);
  check_alike("tuning table", all, &Choices::table);
  return {settings_.mapping, settings_.network,
          std::ranges::all_of(all, &Choices::has_nccl_bootstrap)};
}

void ManagerCore::close() noexcept {
  if (birth_.is_inherited()) return;
  const auto setup = begin_setup();
  group_.close();
}

void ManagerCore::reserve(std::size_t bytes) {
  const auto setup = begin_setup();
  const auto capacities = group_.gather("reserving a segment", [&] {
    check_usable();
    if (bytes > max_bytes) {
      fail(ErrorCode::invalid_argument, "a segment has at most {}, not {}", format_size(max_bytes),
           format_size(bytes));
    }
    if (segments_.size() == max_segments) {
      fail(ErrorCode::unsupported, "a heap has at most {} segments", max_segments);
    }
    return round_up(bytes, Heap::granule);
  });
  const std::size_t capacity = capacities[rank()];
  Segment segment{wiring_->map_segment(capacity), capacities};
  const MemoryPointer& own = segment.memory[nodes().local_index_of(rank())];

  // No rank hands the segment out before every rank's kernels can look it up.
  group_.agree("recording the segment", [&] { record_segment(segments_.size(), segment); });
  add_overhead(own->size() - capacity);
  heap_->add_segment(own, capacity);
  log().info(fmt::format("reserved segment {}, of {}", segments_.size(), format_size(capacity)));
  segments_.push_back(std::move(segment));
}

void ManagerCore::record_segment(std::size_t number, const Segment& segment) {
  std::array<SegmentTable::Entry, max_node_ranks> row{};
  for (const int peer : nodes().near()) {
    const int local_index = nodes().local_index_of(peer);
    const MemoryPointer& memory = segment.memory[local_index];
    if (!memory) continue;
    check_size(*memory, peer, segment.capacities[peer]);
    row[local_index] = {reinterpret_cast<std::uintptr_t>(memory->data()), segment.capacities[peer]};
  }
  driver_.memory->write(segment_table()->entries + number, std::as_bytes(std::span(row)));
}

void ManagerCore::check_usable() const {
  failure_->check();
  if (is_asleep_) fail_since_asleep();
}

void ManagerCore::add_scratch_owner(std::weak_ptr<ScratchOwner> owner) {
  const std::scoped_lock lock(owners_mutex_);
  std::erase_if(scratch_owners_, [](const auto& old) { return old.expired(); });
  scratch_owners_.push_back(std::move(owner));
}

void ManagerCore::remove_scratch_owner(const ScratchOwner& owner) {
  const std::scoped_lock lock(owners_mutex_);
  std::erase_if(scratch_owners_, [&](const auto& one) { return one.lock().get() == &owner; });
}

std::vector<std::shared_ptr<ScratchOwner>> ManagerCore::scratch_owners() const {
  std::vector<std::shared_ptr<ScratchOwner>> live;
  const std::scoped_lock lock(owners_mutex_);
  for (const auto& weak : scratch_owners_) {
    if (auto owner = weak.lock()) live.push_back(std::move(owner));
  }
  return live;
}

Group ManagerCore::group_of(const Roster& roster) {
  const auto all_gather = [this, &roster](auto mine, auto all, auto timeout) {
    member_gather_->all_gather(roster, mine, all, timeout, group_.while_waiting());
  };
  Group group(callback_bootstrap(roster.nodes().rank(), roster.nodes().world_size(), all_gather),
              group_.timeout(), roster.members());
  if (wiring_->is_linked()) return group;
  failure_->check();  // A recovery has failed, or else this is a newcomer.
  group.go_alone();
  return group;
}

SharedMemory ManagerCore::map_memory(Group& group, const Nodes& nodes, std::size_t bytes) {
  SharedMemory memory = wiring_->map_scratch(group, nodes, bytes);
  group.agree("checking its peers' memory", [&] {
    for (const int peer : nodes.near())
      check_size(*memory[nodes.local_index_of(peer)], peer, bytes);
  });
  return memory;
}

Descriptor ManagerCore::allocate(std::size_t bytes, Stream stream, const AllocateOptions& options) {
  failure_->check();
  return heap_->allocate(bytes, stream, options);
}

std::optional<Location> ManagerCore::locate(const void* data, std::size_t bytes, Stream stream,
                                            std::string_view name) const {
  if (const auto location = heap_->locate(data, bytes, name)) return location;
  // Another manager's region has bounds all the same.
  if (const auto other = heap_holding(data)) (void)other->locate(data, bytes, name);
  driver_.memory->check_reachable(data, bytes, stream, name);
  return std::nullopt;
}

void* ManagerCore::peer_address(int peer, std::size_t segment, std::size_t offset,
                                std::size_t bytes) const {
  if (segment < segments_.size()) {
    const Memory& memory = *segments_[segment].memory[nodes().local_index_of(peer)];
    if (offset <= memory.size() && bytes <= memory.size() - offset) return memory.data() + offset;
  }
  fail(ErrorCode::system, "rank {} named a buffer that is outside its heap", peer);
}

std::shared_ptr<Share> ManagerCore::share(const void* pointer) {
  const auto setup = begin_setup();
  auto share = std::make_shared<Share>(*this, pointer);
  shares_.insert(share);
  links().add_listener(share);
  failure_->add_source(share);
  add_scratch_owner(share);
  add_overhead(share->overhead());
  return share;
}

void ManagerCore::unshare(const std::shared_ptr<Share>& share, Stream stream) {
  const auto setup = begin_setup();
  const auto ids = group_.gather("unsharing a region", [&] {
    if (!shares_.contains(share)) {
      fail(ErrorCode::invalid_argument,
           "that SharedRegion is empty, unshared, or another manager's");
    }
    wait_for(*driver_.streams, stream);
    share->check();
    return share->id();
  });
  for (int rank = 1; rank < world_size(); ++rank) {
    if (ids[static_cast<std::size_t>(rank)] == ids[0]) continue;
    throw Error(ErrorCode::mismatch,
                fmt::format("ranks 0 and {} unshare different shared regions", rank), rank);
  }
  share->unpin();
  remove_overhead(share->overhead());
  remove_scratch_owner(*share);
  shares_.erase(share);
}

Usage ManagerCore::usage() const {
  Usage usage = heap_->usage();
  usage.overhead = overhead_;
  usage.staged_calls = staged_calls_;
  return usage;
}

std::string ManagerCore::describe() const {
  const bool on_cuda = placement_.backend == Backend::cuda;
  std::string text =
      fmt::format("rank: {} of {}, on node {}\nbackend: {} ({})\n", rank(), world_size(),
                  placement_.node, name_of(placement_.backend), placement_.backend_reason);
  if (on_cuda) {
    text += fmt::format(
        "device: {}, {}, {} ({}{})\n", placement_.ordinal, placement_.gpu.name, placement_.gpu.uuid,
        placement_.device_reason,
        placement_.sharers > 1 ? fmt::format("; {} ranks share it", placement_.sharers) : "");
  }
  if (!settings_.tuning_table.empty()) text += "tuning table: " + settings_.tuning_table + '\n';
  return text +
         fmt::format("{}\nheap: {}", wiring_->describe(), format_size(heap_->usage().capacity));
}

}  // namespace ub::detail
