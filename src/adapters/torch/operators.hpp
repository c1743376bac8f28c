#pragma once

// Turns a function over a Call into a collective operator. Every operator is registered as
// CompositeExplicitAutograd, so that a tensor on the wrong device reaches our checks.

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "adapters/torch/call.hpp"
#include "adapters/torch/refusals.hpp"
#include "adapters/torch/text.hpp"
#include "base/format.hpp"

namespace ub::pytorch {

template <auto Function>
struct Kernels;

/// The operator takes the function's arguments, and then a tag and the group's name.
template <class Result, class... Arguments, Result (*Function)(Call&, Arguments...)>
struct Kernels<Function> {
  static Result plain(Arguments... arguments, std::int64_t tag, const std::optional<Text>& text) {
    const GroupName name = value_of(text);
    begin_collective();
    try {
      Call call(Group::find(name), tag);
      return Function(call, arguments...);
    } catch (const std::exception& error) {
      count_refusal(name, error.what());
      throw;
    }
  }

  static Result in_turn(const Tensor& /*turn*/, Arguments... arguments, std::int64_t tag,
                        const std::optional<Text>& text) {
    return plain(arguments..., tag, text);
  }
};

/// Declares and implements collective operators. Their `arguments` are spelt as in a schema. They
/// include the `*`, end in a comma, and leave out the tag and the group's name.
class CollectiveOperators {
 public:
  template <auto Function>
  void add(std::string_view name, std::string_view arguments, std::string_view results) {
    add(std::string(name), arguments, results, TORCH_BOX(&Kernels<Function>::plain));
  }

  /// An `_out` form has a private twin, whose first argument is a tensor that it ignores. Compiled
  /// code calls the twin, and that argument holds the call in its place: see _ordering.py.
  template <auto Function>
  void add_out(std::string_view name, std::string_view arguments) {
    add<Function>(name, arguments, "()");
    add(fmt::format("_{}_in_turn", name), fmt::format("Tensor(turn!) turn, {}", arguments), "()",
        TORCH_BOX(&Kernels<Function>::in_turn));
  }

 private:
  using Library = torch::stable::detail::StableLibrary;

  void add(const std::string& name, std::string_view arguments, std::string_view results,
           void (*kernel)(StableIValue*, std::uint64_t, std::uint64_t)) {
    schemas_.def(
        fmt::format("{}({} int tag=0, str? group_name=None) -> {}", name, arguments, results)
            .c_str());
    kernels_.impl(name.c_str(), kernel);
  }

  Library schemas_{Library::Kind::FRAGMENT, "userbuffers", "", __FILE__, __LINE__};
  Library kernels_{Library::Kind::IMPL, "userbuffers", "CompositeExplicitAutograd", __FILE__,
                   __LINE__};
};

void add_plain_collectives(CollectiveOperators& operators);
void add_uneven_collectives(CollectiveOperators& operators);
void add_fused_collectives(CollectiveOperators& operators);
void add_point_to_point(CollectiveOperators& operators);
void add_expert_exchange(CollectiveOperators& operators);

}  // namespace ub::pytorch
