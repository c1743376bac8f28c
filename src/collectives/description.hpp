#pragma once

// What describes a collective and its algorithms.

#include "base/type_list.hpp"
#include "collectives/call_builder.hpp"
#include "collectives/estimate.hpp"
#include "collectives/internode_plan.hpp"
#include "collectives/planner.hpp"
#include "collectives/signature.hpp"
#include "protocol/fifo/fifo.hpp"

namespace ub::detail {

/// One way to run a collective within a node, whose kernels take the parameters `P`. If it names an
/// algorithm of the all-reduce as its `Sum`, that runs first, and `split_off_sum` gives its
/// parameters.
template <class A, class P>
concept AlgorithmFor = requires(P& call, const Planner& planner, int ranks) {
  requires std::derived_from<P, typename A::Kernel::Parameters>;  // See protocol/kernel.hpp.
  // What it would cost, or nothing where it does not apply. communicator/choice.cpp goes by this.
  { A::estimate(call, ranks) } -> std::convertible_to<std::optional<Estimate>>;
  A::plan(call, planner);  // Cuts the call up among blocks.
};

template <class P, class... A>
constexpr bool are_algorithms(List<A...> /*list*/) {
  return (AlgorithmFor<A, P> && ...);
}

/// What every entry of the list of collectives has.
template <class C>
concept Named = requires(const Signature& signature) {
  { C::traits } -> std::same_as<const Traits&>;
  // For errors: its size, and what else of a signature is its own.
  { C::fields_of(signature) } -> std::same_as<Signature::Fields>;
};

/// It has one kernel, which moves its data through the FIFOs, on one node and on several.
template <class C>
concept ByFifos = std::derived_from<typename C::Kernel::Parameters, FifoCall>;

/// It has algorithms within a node. Across nodes it goes by the pipeline, unless it has another
/// Description for that, named `AcrossNodes`.
template <class C>
concept ByAlgorithms = requires(const typename C::Arguments& arguments,
                                typename C::Parameters& call, int rank, int ranks) {
  // Fills in the parameters that follow from the sizes.
  { C::set_sizes(call, arguments, rank, ranks) } -> std::same_as<Partition>;
  typename C::KernelAcrossNodes;
  requires are_algorithms<typename C::Parameters>(typename C::Algorithms{});
};

/// A collective. Most derive all but their traits and algorithms from collectives/plain.hpp. A call
/// goes through `check`, `set_sizes` and `bind`, in communicator/prepare.hpp.
template <class C>
concept Description = Named<C> && (ByFifos<C> || ByAlgorithms<C>) &&
                      requires(const typename C::Arguments& arguments, typename C::Parameters& call,
                               CallBuilder& builder, int ranks) {
                        // Judges all arguments but the buffers.
                        { C::check(arguments, ranks) } -> std::same_as<Support>;
                        // Checks the buffers and attaches them. It gives what the ranks must agree
                        // on.
                        { C::bind(builder, call, arguments) } -> std::same_as<Signature>;
                      };

}  // namespace ub::detail
