#include "collectives/list.hpp"

namespace ub::detail {

std::span<const Traits> all_traits() {
  static constexpr auto traits = []<class... C>(List<C...> /*list*/) {
    return std::array{C::traits...};
  }(Collectives{});
  static_assert([]<class... C>(List<C...> /*list*/) { return (Named<C> && ...); }(Collectives{}));
  return traits;
}

}  // namespace ub::detail
