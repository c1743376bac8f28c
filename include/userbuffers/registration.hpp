#pragma once

#include <cstddef>
#include <memory>

#include <userbuffers/export.hpp>

namespace ub {

namespace detail {
class RegistrationCore;
struct Access;
}  // namespace detail

/// Keeps memory that the caller allocated registered with a manager, so that peers can read a large
/// call's input where it lies. Peers never write to registered memory, and results are the same
/// with and without it. See UserBuffersManager::register_memory.
///
/// Destroying it is local, and never waits for a peer. Calls that are queued stay valid, and graphs
/// go on as they would with memory that was never registered. Destroy it before you free the
/// memory. Peers close their mappings in a later registration, once no call or graph uses the
/// memory, or else when their managers end. Until then the GPU cannot give the memory to anybody
/// else.
class USERBUFFERS_API Registration {
 public:
  Registration() noexcept = default;
  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&&) noexcept = default;
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() = default;

  /// The size of the allocations that every peer has mapped for it. It is 0 where none could be.
  [[nodiscard]] std::size_t mapped_bytes() const noexcept;

  /// Ends it now.
  void reset() noexcept { core_.reset(); }

 private:
  friend struct detail::Access;

  explicit Registration(std::shared_ptr<detail::RegistrationCore> core) noexcept;

  std::shared_ptr<detail::RegistrationCore> core_;
};

}  // namespace ub
