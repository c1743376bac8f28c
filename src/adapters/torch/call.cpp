#include "adapters/torch/call.hpp"

#include <array>
#include <span>
#include <utility>

#include "adapters/torch/choice.hpp"
#include "base/fail.hpp"
#include "base/hash.hpp"

namespace ub::pytorch {
namespace {

std::uint32_t digest_of(std::uint32_t earlier, Dtype dtype, ShapeView shape) {
  const std::array head{earlier, static_cast<std::uint32_t>(dtype.code)};
  const std::uint64_t hash = detail::stable_hash(
      std::as_bytes(shape), detail::stable_hash(std::as_bytes(std::span(head))));
  return static_cast<std::uint32_t>(hash ^ (hash >> 32));
}

}  // namespace

Call::Call(std::shared_ptr<Group> group, std::int64_t tag)
    : group_(std::move(group)), options_{.tag = static_cast<std::uint64_t>(tag)} {}

int Call::checked_rank(std::string_view argument, std::int64_t rank) const {
  const int ranks = communicator().world_size();
  if (rank >= 0 && rank < ranks) return static_cast<int>(rank);
  detail::fail(ErrorCode::invalid_argument, "{} is {}, but must be from 0 to {}", argument, rank,
               ranks - 1);
}

void Call::check_world_size(std::int64_t world_size) const {
  const int ranks = communicator().world_size();
  if (world_size == ranks) return;
  detail::fail(ErrorCode::invalid_argument, "world_size is {}, but the group has {} ranks",
               world_size, ranks);
}

const void* Call::read(const Operand& operand) {
  if (operand.is_contiguous()) return operand.data();
  return copies_.emplace_back(torch::stable::contiguous(operand.tensor())).data_ptr();
}

Tensor Call::new_result(const Operand& input, Dtype dtype, ShapeView shape, Shape strides) {
  return new_tensor(*group_, home_beside(*group_, input), dtype, shape, std::move(strides));
}

void Call::agree_on(Dtype dtype, ShapeView shape) {
  options_.shape_digest = digest_of(options_.shape_digest, dtype, shape);
}

CallOptions Call::options_for(const Operand& message) const {
  return {.tag = options_.tag, .shape_digest = digest_of(0, message.dtype(), message.shape())};
}

void Call::set_op(std::string_view op, double scale) {
  options_.op = parse_choice<ReduceOp>("op", op);
  if (options_.op != ReduceOp::premul_sum && scale != 1) {
    detail::fail(ErrorCode::invalid_argument, "scale is {}, but only the op 'premul_sum' takes one",
                 scale);
  }
  options_.scale = scale;
}

}  // namespace ub::pytorch
