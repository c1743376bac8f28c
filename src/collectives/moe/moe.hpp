#pragma once

// The two halves of the exchange for a mixture of experts.

#include "collectives/description.hpp"
#include "collectives/moe/combine.hpp"
#include "collectives/moe/dispatch.hpp"

namespace ub::detail {

Support judge_layout(const ExpertLayout& layout);

/// What both have for their errors.
struct ExpertErrors {
  /// The words for the `details` of a bad argument that a kernel has found.
  static std::string explain(const Signature& signature,
                             std::span<const Word, field::signature> details);
};

namespace collective {

struct Dispatch : ExpertErrors {
  static constexpr Traits traits{.name = "dispatch", .tuning_key = "", .size = Size::tokens};

  struct Arguments : DispatchArguments {
    CallOptions options;
  };
  using Parameters = DispatchCall;
  using Kernel = DispatchKernel;

  static Support check(const Arguments& arguments, int ranks);
  static Signature bind(CallBuilder& builder, DispatchCall& call, const Arguments& arguments);
  static Signature::Fields fields_of(const Signature& signature);
};

struct Combine : ExpertErrors {
  static constexpr Traits traits{
      .name = "combine", .tuning_key = "", .size = Size::tokens, .reduced_types = float_types};

  struct Arguments : CombineArguments {
    CallOptions options;
  };
  using Parameters = ExpertCall;
  using Kernel = CombineKernel;

  static Support check(const Arguments& arguments, int ranks);
  static Signature bind(CallBuilder& builder, ExpertCall& call, const Arguments& arguments);
  static Signature::Fields fields_of(const Signature& signature);
};

}  // namespace collective
}  // namespace ub::detail
