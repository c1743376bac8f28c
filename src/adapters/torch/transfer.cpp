#include "adapters/torch/transfer.hpp"

namespace ub::pytorch {

Transfer::Transfer(Call& call, const Tensor& input)
    : call_(call),
      input_(call.group(), "input", input),
      shape_(input_.shape().begin(), input_.shape().end()) {}

std::size_t Transfer::part_count() const {
  const int ranks = call_.communicator().world_size();
  input_.expect_dimensions();
  if (input_.shape().front() % ranks != 0) {
    input_.refuse(fmt::format("has the shape {}, but its first size must be a multiple of {} ranks",
                              to_text(input_.shape()), ranks));
  }
  return input_.count() / ranks;
}

std::size_t Transfer::join_parts() {
  input_.expect_dimensions();
  shape_.front() *= call_.communicator().world_size();
  return input_.count();
}

std::size_t Transfer::split_into_parts() {
  const std::size_t count = part_count();
  shape_.front() /= call_.communicator().world_size();
  return count;
}

Tensor Transfer::into_new() const {
  Tensor output = call_.new_result(input_, input_.dtype(), shape_);
  if (!has_output_) fill_with_zeros(call_.group(), output);
  run(output.data_ptr());
  return output;
}

void Transfer::into(const Tensor& output) const {
  if (!has_output_) return run(nullptr);
  run(Operand(call_.group(), "output", output).writable(input_.dtype(), shape_));
}

void Transfer::run(void* to) const {
  const void* from = has_input_ ? call_.read(input_) : nullptr;
  // The output's shape, since the inputs of an uneven gather differ by rank.
  call_.agree_on(input_.dtype(), first_sizes_differ_ ? input_.row_shape() : ShapeView(shape_));
  call_.launch([&](Communicator& comm, Stream stream, const CallOptions& options) {
    collective_(comm, from, to, stream, options);
  });
}

}  // namespace ub::pytorch
