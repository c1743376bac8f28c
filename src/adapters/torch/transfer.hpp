#pragma once

// The collectives with one input and one output, and how each becomes two operators.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "adapters/torch/operators.hpp"
#include "base/format.hpp"

namespace ub::pytorch {

/// A collective whose input has been checked, and whose output is still to be found.
class Transfer {
 public:
  using Collective =
      std::function<void(Communicator&, const void* from, void* to, Stream, const CallOptions&)>;

  Transfer(Call& call, const Tensor& input);

  [[nodiscard]] const Operand& input() const { return input_; }
  /// The elements of one rank's part of the input, whose first size the ranks must divide.
  [[nodiscard]] std::size_t part_count() const;

  /// Without it, the output has the input's shape.
  void set_first_size(std::int64_t size) { shape_.front() = size; }
  /// The output has the inputs of all ranks, along its first dimension. Gives a part's elements.
  std::size_t join_parts();
  /// The reverse: the output is one rank's part of the input.
  std::size_t split_into_parts();
  /// Without it, the ranks must agree on the output's whole shape.
  void let_first_sizes_differ() { first_sizes_differ_ = true; }
  /// On the other ranks, the input gives only its shape and its dtype.
  void read_only_on(std::int64_t root) { has_input_ = call_.communicator().rank() == root; }
  /// On the other ranks a new result is all zeros, and a given output is ignored.
  void deliver_only_to(std::int64_t root) { has_output_ = call_.communicator().rank() == root; }
  void set_collective(Collective collective) { collective_ = std::move(collective); }

  [[nodiscard]] Tensor into_new() const;
  void into(const Tensor& output) const;

 private:
  void run(void* to) const;

  Call& call_;
  Operand input_;
  Shape shape_;
  Collective collective_;
  bool first_sizes_differ_ = false;
  bool has_input_ = true;
  bool has_output_ = true;
};

/// The two operators of a collective. The output comes right after the input.
template <auto Prepare>
struct Forms;

template <class... Rest, Transfer (*Prepare)(Call&, const Tensor&, Rest...)>
struct Forms<Prepare> {
  static Tensor functional(Call& call, const Tensor& input, Rest... rest) {
    return Prepare(call, input, rest...).into_new();
  }
  static Tensor functional_with_size(Call& call, const Tensor& input, std::int64_t world_size,
                                     Rest... rest) {
    const Transfer transfer = Prepare(call, input, rest...);
    call.check_world_size(world_size);
    return transfer.into_new();
  }
  static void out(Call& call, const Tensor& input, const Tensor& output, Rest... rest) {
    Prepare(call, input, rest...).into(output);
  }
};

/// `own` are the collective's arguments after its tensors, as CollectiveOperators takes them.
template <auto Prepare>
void add_out_form(CollectiveOperators& operators, std::string_view name, std::string_view own) {
  operators.add_out<&Forms<Prepare>::out>(fmt::format("{}_out", name),
                                          fmt::format("Tensor input, Tensor(a!) output, {}", own));
}

template <auto Prepare, bool TakesWorldSize = false>
void add_both_forms(CollectiveOperators& operators, std::string_view name, std::string_view own) {
  if constexpr (TakesWorldSize) {
    operators.add<&Forms<Prepare>::functional_with_size>(
        name, fmt::format("Tensor input, int world_size, {}", own), "Tensor");
  } else {
    operators.add<&Forms<Prepare>::functional>(name, fmt::format("Tensor input, {}", own),
                                               "Tensor");
  }
  add_out_form<Prepare>(operators, name, own);
}

}  // namespace ub::pytorch
