#include <tuple>
#include <utility>

#include "adapters/c/call.hpp"
#include "collectives/checks.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

RmsNormArguments convert(const ub_rms_norm_arguments* given) {
  const auto arguments = read_struct(&required(given, "arguments"), "the fused call's arguments");
  return {.rows = arguments.rows,
          .hidden = arguments.hidden,
          .type = static_cast<DataType>(arguments.type),
          .input = arguments.input,
          .bias = arguments.bias,
          .residual = arguments.residual,
          .residual_out = arguments.residual_out,
          .sharded_residual = arguments.sharded_residual != 0,
          .weight = arguments.weight,
          .weight_is_f32 = arguments.weight_is_f32 != 0,
          .one_plus_weight = arguments.one_plus_weight != 0,
          .epsilon = arguments.epsilon,
          .output = arguments.output,
          .quantization = static_cast<Quantization>(arguments.quantization),
          .quantized = arguments.quantized,
          .global_scale = arguments.global_scale,
          .scales = arguments.scales,
          .scale_layout = static_cast<ScaleLayout>(arguments.scale_layout),
          .scale_stride = arguments.scale_stride,
          .power_of_two_scales = arguments.power_of_two_scales != 0,
          .pre_weight = arguments.pre_weight,
          .finalize = {.top_k = arguments.finalize_top_k,
                       .expert_rows = arguments.finalize_expert_rows,
                       .expert_row_count = arguments.finalize_expert_row_count,
                       .row_indices = arguments.finalize_row_indices,
                       .weights = arguments.finalize_weights}};
}

/// The caller's count for each rank.
std::span<const std::size_t> per_rank(ub_communicator* communicator, Stream stream,
                                      const size_t* counts, std::string_view name) {
  const size_t* first = or_refuse(communicator, stream, [&] { return &required(counts, name); });
  return {first, static_cast<std::size_t>(unwrap(communicator).world_size())};
}

}  // namespace

ub_status ub_all_reduce(ub_communicator* communicator, const void* input, void* output,
                        size_t count, ub_data_type type, ub_stream stream,
                        const ub_call_options* options) {
  return plain<&Communicator::all_reduce>(communicator, stream, options, input, output, count,
                                          static_cast<DataType>(type));
}

ub_status ub_all_reduce_rms_norm(ub_communicator* communicator,
                                 const ub_rms_norm_arguments* arguments, ub_stream stream,
                                 const ub_call_options* options) {
  return collective(
      communicator, stream, options, [&](Communicator& comm, const CallOptions& given) {
        comm.all_reduce_rms_norm(
            or_refuse(communicator, stream, [&] { return convert(arguments); }), stream, given);
      });
}

ub_status ub_all_gather_rows(ub_communicator* communicator, const void* input, void* output,
                             size_t rows, size_t hidden, ub_data_type type, ub_stream stream,
                             const ub_call_options* options) {
  return plain<&Communicator::all_gather_rows>(communicator, stream, options, input, output, rows,
                                               hidden, static_cast<DataType>(type));
}

ub_status ub_reduce_scatter(ub_communicator* communicator, const void* input, void* output,
                            size_t count, ub_data_type type, ub_stream stream,
                            const ub_call_options* options) {
  return plain<&Communicator::reduce_scatter>(communicator, stream, options, input, output, count,
                                              static_cast<DataType>(type));
}

ub_status ub_all_gather(ub_communicator* communicator, const void* input, void* output,
                        size_t count, ub_data_type type, ub_stream stream,
                        const ub_call_options* options) {
  return plain<&Communicator::all_gather>(communicator, stream, options, input, output, count,
                                          static_cast<DataType>(type));
}

ub_status ub_broadcast(ub_communicator* communicator, const void* input, void* output, size_t count,
                       ub_data_type type, int root, ub_stream stream,
                       const ub_call_options* options) {
  return plain<&Communicator::broadcast>(communicator, stream, options, input, output, count,
                                         static_cast<DataType>(type), root);
}

ub_status ub_reduce(ub_communicator* communicator, const void* input, void* output, size_t count,
                    ub_data_type type, int root, ub_stream stream, const ub_call_options* options) {
  return plain<&Communicator::reduce>(communicator, stream, options, input, output, count,
                                      static_cast<DataType>(type), root);
}

ub_status ub_gather(ub_communicator* communicator, const void* input, void* output, size_t count,
                    ub_data_type type, int root, ub_stream stream, const ub_call_options* options) {
  return plain<&Communicator::gather>(communicator, stream, options, input, output, count,
                                      static_cast<DataType>(type), root);
}

ub_status ub_scatter(ub_communicator* communicator, const void* input, void* output, size_t count,
                     ub_data_type type, int root, ub_stream stream,
                     const ub_call_options* options) {
  return plain<&Communicator::scatter>(communicator, stream, options, input, output, count,
                                       static_cast<DataType>(type), root);
}

ub_status ub_barrier(ub_communicator* communicator, ub_stream stream,
                     const ub_call_options* options) {
  return plain<&Communicator::barrier>(communicator, stream, options);
}

ub_status ub_all_to_all(ub_communicator* communicator, const void* input, void* output,
                        size_t count, ub_data_type type, ub_stream stream,
                        const ub_call_options* options) {
  return plain<&Communicator::all_to_all>(communicator, stream, options, input, output, count,
                                          static_cast<DataType>(type));
}

ub_status ub_all_gather_v(ub_communicator* communicator, const void* input, void* output,
                          const size_t* counts, ub_data_type type, ub_stream stream,
                          const ub_call_options* options) {
  return collective(
      communicator, stream, options, [&](Communicator& comm, const CallOptions& given) {
        comm.all_gather_v(input, output, per_rank(communicator, stream, counts, "counts"),
                          static_cast<DataType>(type), stream, given);
      });
}

ub_status ub_reduce_scatter_v(ub_communicator* communicator, const void* input, void* output,
                              const size_t* counts, ub_data_type type, ub_stream stream,
                              const ub_call_options* options) {
  return collective(
      communicator, stream, options, [&](Communicator& comm, const CallOptions& given) {
        comm.reduce_scatter_v(input, output, per_rank(communicator, stream, counts, "counts"),
                              static_cast<DataType>(type), stream, given);
      });
}

ub_status ub_all_to_all_v(ub_communicator* communicator, const void* input,
                          const size_t* send_counts, void* output, const size_t* recv_counts,
                          ub_data_type type, ub_stream stream, const ub_call_options* options) {
  return collective(
      communicator, stream, options, [&](Communicator& comm, const CallOptions& given) {
        const auto sent = per_rank(communicator, stream, send_counts, "send_counts");
        const auto received = per_rank(communicator, stream, recv_counts, "recv_counts");
        comm.all_to_all_v(input, sent, output, received, static_cast<DataType>(type), stream,
                          given);
      });
}

ub_status ub_supports(const ub_communicator* communicator, ub_collective collective, size_t count,
                      ub_data_type type, const ub_call_options* options) {
  return guarded([&] {
    detail::require(unwrap(communicator)
                        .supports(static_cast<Collective>(collective), count,
                                  static_cast<DataType>(type), call_options(options)));
  });
}

ub_status ub_supports_rms_norm(const ub_communicator* communicator,
                               const ub_rms_norm_arguments* arguments,
                               const ub_call_options* options) {
  return guarded([&] {
    detail::require(unwrap(communicator).supports(convert(arguments), call_options(options)));
  });
}

ub_status ub_owned_rows(const ub_communicator* communicator, size_t rows, int rank, size_t* first,
                        size_t* count) {
  return guarded([&] {
    const RowRange own = unwrap(communicator).owned_rows(rows, rank);
    std::tie(required(first, "first"), required(count, "count")) = std::pair(own.first, own.count);
  });
}

ub_status ub_scales_size_in_bytes(const ub_rms_norm_arguments* arguments, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = scales_size_in_bytes(convert(arguments)); });
}
