#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "adapters/torch/new_tensor.hpp"
#include "adapters/torch/operand.hpp"

namespace ub::pytorch {

/// One call of a collective operator, from its tensors to its launch.
class Call {
 public:
  Call(std::shared_ptr<Group> group, std::int64_t tag);

  [[nodiscard]] Group& group() const { return *group_; }
  [[nodiscard]] const Communicator& communicator() const { return group_->communicator(); }
  [[nodiscard]] const CallOptions& options() const { return options_; }

  /// Gives an argument that must be a rank of the group.
  [[nodiscard]] int checked_rank(std::string_view argument, std::int64_t rank) const;
  /// A result whose shape depends on the number of ranks takes that number as an argument. Compiled
  /// code knows only its arguments, and could otherwise be run on a later group of another size.
  void check_world_size(std::int64_t world_size) const;

  /// The operand's elements, one after the other. They are a copy unless it is contiguous.
  [[nodiscard]] const void* read(const Operand& operand);
  /// The copies that `read` has made.
  [[nodiscard]] const std::vector<Tensor>& copies() const { return copies_; }
  /// It lies in the heap if `input` does. `strides` are as for `new_tensor`.
  [[nodiscard]] Tensor new_result(const Operand& input, Dtype dtype, ShapeView shape,
                                  Shape strides = {});

  /// Ranks that differ in these, or in those of an earlier `agree_on`, get a mismatch.
  void agree_on(Dtype dtype, ShapeView shape);
  /// The options for one message of a batch, whose two ranks must agree on these.
  [[nodiscard]] CallOptions options_for(const Operand& message) const;
  void set_op(std::string_view op, double scale);

  /// Runs `collective(communicator, stream, options)`.
  template <class Collective>
  void launch(Collective collective) {
    group_->enqueue([&](Communicator& comm, Stream stream) { collective(comm, stream, options_); });
  }

 private:
  std::shared_ptr<Group> group_;
  CallOptions options_;
  std::vector<Tensor> copies_;
};

}  // namespace ub::pytorch
