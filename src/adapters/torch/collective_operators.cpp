// The plain collectives as operators. Each has a functional form and one that fills an output.

#include <utility>

#include "adapters/torch/transfer.hpp"
#include "base/fail.hpp"
#include "base/format.hpp"

namespace ub::pytorch {
namespace {

/// For the collectives that take no more than a count and a type.
template <auto Method>
Transfer::Collective over(Elements elements) {
  return [elements](Communicator& comm, const void* from, void* to, Stream stream,
                    const CallOptions& options) {
    (comm.*Method)(from, to, elements.count, elements.type, stream, options);
  };
}

/// The same for those that take a root too.
template <auto Method>
Transfer::Collective rooted(Elements elements, int root) {
  return [elements, root](Communicator& comm, const void* from, void* to, Stream stream,
                          const CallOptions& options) {
    (comm.*Method)(from, to, elements.count, elements.type, root, stream, options);
  };
}

Transfer all_reduce(Call& call, const Tensor& input, const Text& op, double scale) {
  Transfer transfer(call, input);
  transfer.set_collective(
      over<&Communicator::all_reduce>(reduced(transfer.input(), transfer.input().count())));
  call.set_op(op.value, scale);
  return transfer;
}

Transfer reduce_scatter(Call& call, const Tensor& input, const Text& op, double scale) {
  Transfer transfer(call, input);
  transfer.set_collective(
      over<&Communicator::reduce_scatter>(reduced(transfer.input(), transfer.split_into_parts())));
  call.set_op(op.value, scale);
  return transfer;
}

Transfer all_gather(Call& call, const Tensor& input) {
  Transfer transfer(call, input);
  transfer.set_collective(
      over<&Communicator::all_gather>(moved(transfer.input(), transfer.join_parts())));
  return transfer;
}

Transfer all_gather_rows(Call& call, const Tensor& input, std::int64_t rows) {
  Transfer transfer(call, input);
  const Operand& part = transfer.input();
  part.expect_dimensions();
  if (rows < 0) detail::fail(ErrorCode::invalid_argument, "rows is {}, which is negative", rows);
  const std::size_t owned = call.communicator().owned_rows(rows).count;
  if (std::cmp_not_equal(part.shape().front(), owned)) {
    part.refuse(fmt::format("has the shape {}, but this rank owns {} of {} rows",
                            to_text(part.shape()), owned, rows));
  }
  transfer.set_first_size(rows);
  transfer.set_collective(
      [rows, row = moved(part, part.row_count())](Communicator& comm, const void* from, void* to,
                                                  Stream stream, const CallOptions& options) {
        comm.all_gather_rows(from, to, rows, row.count, row.type, stream, options);
      });
  return transfer;
}

Transfer broadcast(Call& call, const Tensor& input, std::int64_t root) {
  Transfer transfer(call, input);
  transfer.set_collective(rooted<&Communicator::broadcast>(
      moved(transfer.input(), transfer.input().count()), call.checked_rank("root", root)));
  return transfer;
}

Transfer reduce(Call& call, const Tensor& input, std::int64_t root, const Text& op, double scale) {
  Transfer transfer(call, input);
  transfer.set_collective(rooted<&Communicator::reduce>(
      reduced(transfer.input(), transfer.input().count()), call.checked_rank("root", root)));
  transfer.deliver_only_to(root);
  call.set_op(op.value, scale);
  return transfer;
}

Transfer gather(Call& call, const Tensor& input, std::int64_t root) {
  Transfer transfer(call, input);
  transfer.set_collective(rooted<&Communicator::gather>(
      moved(transfer.input(), transfer.join_parts()), call.checked_rank("root", root)));
  transfer.deliver_only_to(root);
  return transfer;
}

Transfer scatter(Call& call, const Tensor& input, std::int64_t root) {
  Transfer transfer(call, input);
  transfer.set_collective(rooted<&Communicator::scatter>(
      moved(transfer.input(), transfer.split_into_parts()), call.checked_rank("root", root)));
  transfer.read_only_on(root);
  return transfer;
}

Transfer all_to_all(Call& call, const Tensor& input) {
  Transfer transfer(call, input);
  transfer.set_collective(
      over<&Communicator::all_to_all>(moved(transfer.input(), transfer.part_count())));
  return transfer;
}

void barrier(Call& call) {
  call.launch([](Communicator& comm, Stream stream, const CallOptions& options) {
    comm.barrier(stream, options);
  });
}

}  // namespace

void add_plain_collectives(CollectiveOperators& operators) {
  add_both_forms<all_reduce>(operators, "all_reduce", "str op='sum', *, float scale=1.0,");
  add_both_forms<reduce_scatter, true>(operators, "reduce_scatter",
                                       "str op='sum', *, float scale=1.0,");
  add_both_forms<all_gather, true>(operators, "all_gather", "*,");
  add_both_forms<all_gather_rows>(operators, "all_gather_rows", "SymInt rows, *,");
  add_both_forms<broadcast>(operators, "broadcast", "int root, *,");
  add_both_forms<reduce>(operators, "reduce", "int root, str op='sum', *, float scale=1.0,");
  add_both_forms<gather, true>(operators, "gather", "int root, *,");
  add_both_forms<scatter, true>(operators, "scatter", "int root, *,");
  add_both_forms<all_to_all>(operators, "all_to_all", "*,");
  operators.add<barrier>("barrier", "*,", "()");
}

}  // namespace ub::pytorch
