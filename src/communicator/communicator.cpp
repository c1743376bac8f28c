#include <utility>

#include <userbuffers/communicator.hpp>

#include "bootstrap/threads.hpp"
#include "communicator/fused_call.hpp"
#include "communicator/prepare.hpp"
#include "communicator/sub_group.hpp"
#include "manager/access.hpp"

namespace ub {

namespace collective = detail::collective;
using detail::Access;
using detail::CommunicatorCore;
using detail::make_call;

Communicator::Communicator(UserBuffersManager& manager, const CommunicatorOptions& options)
    : core_(
          detail::make_communicator(Access::core(manager), options,
                                    detail::default_sizing(manager.backend(), manager.world_size(),
                                                           Access::core(manager)->is_pinned()))) {}

Communicator::Communicator(std::shared_ptr<CommunicatorCore> core) noexcept
    : core_(std::move(core)) {}

Communicator Communicator::of_ranks(UserBuffersManager& manager, const std::vector<int>& ranks,
                                    const CommunicatorOptions& options) {
  return Communicator(detail::make_sub_group(Access::core(manager), ranks, options));
}

std::optional<Communicator> Communicator::split(int color, int key,
                                                const CommunicatorOptions& options) const {
  const CommunicatorCore& parent = *Access::core(*this);
  const std::vector<int> members = detail::members_by_color(parent, color, key);
  if (members.empty()) return std::nullopt;
  return Communicator(detail::make_sub_group(parent.shared_manager(), members, options));
}

std::vector<Communicator> Communicator::create_all(std::span<UserBuffersManager> managers,
                                                   const CommunicatorOptions& options) {
  detail::check_whole_group(managers);
  std::vector<Communicator> communicators;
  while (communicators.size() < managers.size()) communicators.push_back(Communicator(nullptr));
  detail::run_together(managers.size(), [&](std::size_t rank) {
    communicators[rank] = Communicator(managers[rank], options);
  });
  return communicators;
}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator taken(std::move(other));
  std::swap(core_, taken.core_);
  return *this;
}

Communicator::~Communicator() {
  if (core_) core_->close();
}

void Communicator::all_reduce(const void* input, void* output, std::size_t count, DataType type,
                              Stream stream, const CallOptions& options) {
  make_call<collective::AllReduce>(*Access::core(*this), {input, output, count, type, options},
                                   stream);
}

void Communicator::all_reduce_rms_norm(const RmsNormArguments& arguments, Stream stream,
                                       const CallOptions& options) {
  detail::make_fused_call(*Access::core(*this), arguments, options, stream);
}

RowRange Communicator::owned_rows(std::size_t rows, int rank) const {
  detail::require(detail::judge_rank("the rank", rank, world_size()));
  const detail::Range own = detail::Shards::among(world_size(), rows).of(rank);
  return {own.begin, own.size()};
}

void Communicator::all_gather_rows(const void* input, void* output, std::size_t rows,
                                   std::size_t hidden, DataType type, Stream stream,
                                   const CallOptions& options) {
  make_call<collective::AllGatherRows>(*Access::core(*this),
                                       {input, output, rows, type, options, 0, hidden}, stream);
}

void Communicator::reduce_scatter(const void* input, void* output, std::size_t count, DataType type,
                                  Stream stream, const CallOptions& options) {
  make_call<collective::ReduceScatter>(*Access::core(*this), {input, output, count, type, options},
                                       stream);
}

void Communicator::all_gather(const void* input, void* output, std::size_t count, DataType type,
                              Stream stream, const CallOptions& options) {
  make_call<collective::AllGather>(*Access::core(*this), {input, output, count, type, options},
                                   stream);
}

void Communicator::broadcast(const void* input, void* output, std::size_t count, DataType type,
                             int root, Stream stream, const CallOptions& options) {
  make_call<collective::Broadcast>(*Access::core(*this),
                                   {input, output, count, type, options, root}, stream);
}

void Communicator::reduce(const void* input, void* output, std::size_t count, DataType type,
                          int root, Stream stream, const CallOptions& options) {
  make_call<collective::Reduce>(*Access::core(*this), {input, output, count, type, options, root},
                                stream);
}

void Communicator::gather(const void* input, void* output, std::size_t count, DataType type,
                          int root, Stream stream, const CallOptions& options) {
  make_call<collective::Gather>(*Access::core(*this), {input, output, count, type, options, root},
                                stream);
}

void Communicator::scatter(const void* input, void* output, std::size_t count, DataType type,
                           int root, Stream stream, const CallOptions& options) {
  make_call<collective::Scatter>(*Access::core(*this), {input, output, count, type, options, root},
                                 stream);
}

void Communicator::all_gather_v(const void* input, void* output,
                                std::span<const std::size_t> counts, DataType type, Stream stream,
                                const CallOptions& options) {
  make_call<collective::AllGatherV>(*Access::core(*this),
                                    {input, output, 0, type, options, 0, 0, counts}, stream);
}

void Communicator::reduce_scatter_v(const void* input, void* output,
                                    std::span<const std::size_t> counts, DataType type,
                                    Stream stream, const CallOptions& options) {
  make_call<collective::ReduceScatterV>(*Access::core(*this),
                                        {input, output, 0, type, options, 0, 0, counts}, stream);
}

void Communicator::all_to_all(const void* input, void* output, std::size_t count, DataType type,
                              Stream stream, const CallOptions& options) {
  make_call<collective::AllToAll>(*Access::core(*this), {input, output, count, type, options},
                                  stream);
}

void Communicator::all_to_all_v(const void* input, std::span<const std::size_t> send_counts,
                                void* output, std::span<const std::size_t> recv_counts,
                                DataType type, Stream stream, const CallOptions& options) {
  make_call<collective::AllToAllV>(
      *Access::core(*this), {input, send_counts, output, recv_counts, type, options}, stream);
}

void Communicator::dispatch(const DispatchArguments& arguments, Stream stream,
                            const CallOptions& options) {
  make_call<collective::Dispatch>(*Access::core(*this), {arguments, options}, stream);
}

void Communicator::combine(const CombineArguments& arguments, Stream stream,
                           const CallOptions& options) {
  make_call<collective::Combine>(*Access::core(*this), {arguments, options}, stream);
}

std::size_t Communicator::routing_bytes(const ExpertLayout& layout) const {
  detail::require(detail::judge_layout(layout));
  return detail::Routing::bytes(layout.capacity, world_size());
}

void Communicator::barrier(Stream stream, const CallOptions& options) {
  make_call<collective::Barrier>(*Access::core(*this), {.type = DataType::u8, .options = options},
                                 stream);
}

Support Communicator::supports(Collective collective, std::size_t count, DataType type,
                               const CallOptions& options) const {
  const int ranks = world_size();
  for (const detail::Traits& traits : detail::all_traits()) {
    if (traits.id == collective)
      return check_plain(traits, {.count = count, .type = type, .options = options}, ranks);
  }
  return detail::refuse("{} is not a Collective", static_cast<int>(collective));
}

Support Communicator::supports(const RmsNormArguments& arguments,
                               const CallOptions& options) const {
  return collective::AllReduceRmsNorm::check({arguments, options}, world_size());
}

void Communicator::synchronize(Stream stream) { Access::core(*this)->synchronize(stream); }
void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  Access::core(*this)->set_timeout(timeout);
}
void Communicator::order_replays() { Access::core(*this)->order_replays(); }
void Communicator::check() const { Access::core(*this)->check(); }
Backlog Communicator::backlog() const { return Access::core(*this)->backlog(); }
void Communicator::refuse(std::string_view reason, Stream stream) {
  Access::core(*this)->refuse(reason, stream);
}
void Communicator::suspend() { Access::core(*this)->suspend(); }
void Communicator::resume() { Access::core(*this)->resume(); }

void Communicator::abort(std::string_view reason) { Access::core(*this)->abort(reason); }
int Communicator::rank() const { return Access::core(*this)->nodes().rank(); }
int Communicator::world_size() const { return Access::core(*this)->nodes().world_size(); }
std::vector<int> Communicator::world_ranks() const {
  return Access::core(*this)->roster().members();
}

}  // namespace ub
