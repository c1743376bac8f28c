// This library's call for each operation.

#include "by_collective.hpp"
#include "implementation.hpp"
#include "parts.hpp"

namespace ub::bench {
namespace {

void dispatch_and_combine(Communicator& comm, const Buffers& buffers, const Workload& work,
                          Stream stream) {
  const Payload states{buffers.input, buffers.received, size_in_bytes(work.type, work.norm.hidden)};
  comm.dispatch({.layout = work.layout(),
                 .tokens = work.rows(),
                 .expert_ids = buffers.expert_ids,
                 .received_ids = buffers.received_ids,
                 .payloads = {states},
                 .routing = buffers.routing},
                stream);
  comm.combine({.layout = work.layout(),
                .tokens = work.rows(),
                .routing = buffers.routing,
                .input = buffers.expert_rows,
                .output = buffers.output,
                .hidden = work.norm.hidden,
                .type = work.type},
               stream);
}

void call(Communicator& comm, const Buffers& buffers, const Workload& work, Stream stream) {
  const void* input = buffers.input;
  void* output = buffers.output;
  const std::size_t count = work.count;
  const DataType type = work.type;
  by_collective(
      work.operation,
      [&](collective::AllReduce) {
        comm.all_reduce(input, output, count, type, stream, work.options());
      },
      [&](collective::ReduceScatter) {
        comm.reduce_scatter(input, output, count, type, stream, work.options());
      },
      [&](collective::AllGather) { comm.all_gather(input, output, count, type, stream); },
      [&](collective::Broadcast) { comm.broadcast(input, output, count, type, work.root, stream); },
      [&](collective::Reduce) {
        comm.reduce(input, output, count, type, work.root, stream, work.options());
      },
      [&](collective::Gather) { comm.gather(input, output, count, type, work.root, stream); },
      [&](collective::Scatter) { comm.scatter(input, output, count, type, work.root, stream); },
      [&](collective::Barrier) { comm.barrier(stream); },
      [&](collective::AllGatherRows) {
        comm.all_gather_rows(input, output, work.rows(), work.norm.hidden, type, stream);
      },
      [&](collective::AllReduceRmsNorm) {
        comm.all_reduce_rms_norm(norm_arguments(buffers, work), stream);
      },
      [&](collective::AllToAll) { comm.all_to_all(input, output, count, type, stream); },
      [&](collective::AllToAllV) {
        comm.all_to_all_v(input, Parts::sent(work, work.rank).counts(), output,
                          Parts::received(work).counts(), type, stream);
      },
      [&](collective::SendRecv) {
        const Send send{input, count, type, work.next_rank()};
        const Recv recv{output, count, type, work.previous_rank()};
        comm.send_recv({&send, 1}, {&recv, 1}, stream);
      },
      [&](HalfOfMoe auto) { dispatch_and_combine(comm, buffers, work, stream); },
      [&](collective::AllGatherV) {
        comm.all_gather_v(input, output, Parts::owned(work).counts(), type, stream);
      },
      [&](collective::ReduceScatterV) {
        comm.reduce_scatter_v(input, output, Parts::owned(work).counts(), type, stream,
                              work.options());
      });
}

}  // namespace

Implementation ours(Communicator& comm, const Buffers& buffers, Stream stream) {
  return {.name = "userbuffers",
          .role = Implementation::Role::ours,
          .buffers = buffers,
          .enqueue = [&comm, stream](const Buffers& pair,
                                     const Workload& work) { call(comm, pair, work, stream); },
          .fuses_norm = true};
}

}  // namespace ub::bench
