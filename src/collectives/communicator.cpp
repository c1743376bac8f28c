#include <utility>

#include <userbuffers/communicator.hpp>

#include "bootstrap/threads.hpp"
#include "collectives/communicator_core.hpp"
#include "memory/access.hpp"

namespace ub {

using detail::Access;
using detail::CommunicatorCore;

Communicator::Communicator(UserBuffersManager& manager, const CommunicatorOptions& options)
    : core_(std::make_shared<CommunicatorCore>(
          Access::core(manager), options,
          detail::default_tuning(manager.backend(), manager.world_size()))) {}

Communicator::Communicator(std::shared_ptr<CommunicatorCore> core) noexcept
    : core_(std::move(core)) {}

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
  CommunicatorCore& core = *Access::core(*this);
  core.launch(core.prepare_all_reduce(input, output, count, type, stream, options), stream);
}

void Communicator::synchronize(Stream stream) { Access::core(*this)->synchronize(stream); }
void Communicator::check() const { Access::core(*this)->check(); }
void Communicator::abort(std::string_view reason) { Access::core(*this)->abort(reason); }
int Communicator::rank() const { return Access::core(*this)->manager().rank(); }
int Communicator::world_size() const { return Access::core(*this)->manager().world_size(); }

}  // namespace ub
