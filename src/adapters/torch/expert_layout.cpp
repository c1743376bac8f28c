#include "adapters/torch/expert_layout.hpp"

#include <string_view>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

int positive(std::string_view name, std::int64_t number) {
  if (number > 0 && std::in_range<int>(number)) return static_cast<int>(number);
  detail::fail(ErrorCode::invalid_argument, "{} is {}, which is {}", name, number,
               number > 0 ? "too large" : "not positive");
}

}  // namespace

ExpertLayout expert_layout(std::int64_t experts, std::int64_t capacity, std::int64_t top_k) {
  return {.capacity = static_cast<std::size_t>(positive("capacity", capacity)),
          .experts = positive("experts", experts),
          .top_k = positive("top_k", top_k)};
}

std::int64_t routing_size(const Communicator& communicator, const ExpertLayout& layout) {
  constexpr std::size_t word = sizeof(std::int64_t);
  return static_cast<std::int64_t>(detail::round_up(communicator.routing_bytes(layout), word) /
                                   word);
}

}  // namespace ub::pytorch
