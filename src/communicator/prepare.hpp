#pragma once

// The way from a collective's arguments to its launch.

#include "collectives/checks.hpp"
#include "collectives/list.hpp"
#include "communicator/choice.hpp"
#include "communicator/communicator_core.hpp"

namespace ub::detail {

/// A call that is ready to launch: its kernel's parameters, and what else the host needs.
template <class C>
struct Prepared : C::Parameters {
  Launch launch;
};

/// Checks the arguments of a call of the collective `C`, chooses its algorithm, and gives what its
/// kernel needs. Dropping the result leaves nothing changed.
template <Description C>
Prepared<C> prepare(const CommunicatorCore& core, const typename C::Arguments& arguments,
                    Stream stream) {
  const Nodes& nodes = core.manager().nodes();
  require(C::check(arguments, nodes.world_size()));
  Prepared<C> call{};
  Launch& launch = call.launch;
  const Partition partition = C::set_sizes(call, arguments, nodes.rank(), nodes.world_size());
  CallBuilder builder(call, core.team(), nodes, [&core, stream](const Buffer& buffer) {
    return core.locate(buffer, stream);
  });
  Signature signature = C::bind(builder, call, arguments);
  signature.operation = launch.operation = operation_of<C>;

  std::optional<std::size_t> algorithm;
  if (const auto& links = core.links()) {
    launch.kernel = kernel_of<typename C::KernelAcrossNodes>;
    launch.internode = {links->routes(), plan_internode(core.planner(), nodes, C::traits,
                                                        signature.type, partition, call)};
  } else {
    algorithm = choose_and_plan<C>(call, core.planner(), core.tuned_limit(C::traits));
    launch.registered_input = core.offer_registered_input(call, stream);
  }
  builder.sign(signature);
  if (algorithm) {
    C::Algorithms::visit(*algorithm, [&]<class A>(A /*algorithm*/) {
      launch.kernel = kernel_of<typename A::Kernel>;
      if constexpr (requires { typename A::Sum; })
        launch.leading_sum = {kernel_of<typename A::Sum::Kernel>, A::split_off_sum(call)};
    });
  }
  launch.key =
      key_of(C::traits, signature.type, call.op, call.team.size, call.is_aligned, call.form);
  launch.buffers = builder.pointers();
  return call;
}

/// Makes a call. Whatever stops it from being launched counts as a refusal.
template <Description C>
void make_call(CommunicatorCore& core, const typename C::Arguments& arguments, Stream stream) {
  try {
    const Prepared<C> call = prepare<C>(core, arguments, stream);
    core.launch(call, call.launch, stream);
  } catch (const std::exception& error) {
    core.refuse(error.what(), stream);
    throw;
  }
}

}  // namespace ub::detail
