#include "adapters/c/call.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

static_assert(UB_MAX_PAYLOADS == DispatchArguments::max_payloads);

ExpertLayout convert(const ub_expert_layout* given) {
  const auto layout = read_struct(&required(given, "layout"), "the experts' layout");
  return {.capacity = layout.capacity, .experts = layout.experts, .top_k = layout.top_k};
}

DispatchArguments convert(const ub_dispatch_arguments* given) {
  const auto arguments = read_struct(&required(given, "arguments"), "the dispatch's arguments");
  DispatchArguments result{.layout = convert(arguments.layout),
                           .tokens = arguments.tokens,
                           .expert_ids = arguments.expert_ids,
                           .received_ids = arguments.received_ids,
                           .routing = arguments.routing};
  if (arguments.id_type != 0) result.id_type = static_cast<DataType>(arguments.id_type);
  std::ranges::transform(arguments.payloads, result.payloads.begin(),
                         [](const ub_payload& payload) {
                           return Payload{payload.input, payload.output, payload.row_bytes};
                         });
  return result;
}

CombineArguments convert(const ub_combine_arguments* given) {
  const auto arguments = read_struct(&required(given, "arguments"), "the combine's arguments");
  return {.layout = convert(arguments.layout),
          .tokens = arguments.tokens,
          .routing = arguments.routing,
          .input = arguments.input,
          .output = arguments.output,
          .hidden = arguments.hidden,
          .type = static_cast<DataType>(arguments.type)};
}

}  // namespace

ub_status ub_dispatch(ub_communicator* communicator, const ub_dispatch_arguments* arguments,
                      ub_stream stream, const ub_call_options* options) {
  return collective(
      communicator, stream, options, [&](Communicator& comm, const CallOptions& given) {
        comm.dispatch(or_refuse(communicator, stream, [&] { return convert(arguments); }), stream,
                      given);
      });
}

ub_status ub_combine(ub_communicator* communicator, const ub_combine_arguments* arguments,
                     ub_stream stream, const ub_call_options* options) {
  return collective(
      communicator, stream, options, [&](Communicator& comm, const CallOptions& given) {
        comm.combine(or_refuse(communicator, stream, [&] { return convert(arguments); }), stream,
                     given);
      });
}

ub_status ub_routing_bytes(const ub_communicator* communicator, const ub_expert_layout* layout,
                           size_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = unwrap(communicator).routing_bytes(convert(layout)); });
}
