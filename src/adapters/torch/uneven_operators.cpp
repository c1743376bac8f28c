// The collectives that take a size for each rank's part, along the first dimension.

#include <utility>
#include <vector>

#include "adapters/torch/transfer.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

using detail::fail;

struct Parts {
  std::vector<std::size_t> counts;  ///< Of elements, for each rank.
  std::int64_t rows = 0;            ///< Of all ranks together.
};

/// Checks the argument `name`, whose sizes count rows of `row.count` elements.
Parts parts_of(const Call& call, std::string_view name, ShapeView sizes, Elements row) {
  const int ranks = call.communicator().world_size();
  if (std::ssize(sizes) != ranks) {
    fail(ErrorCode::invalid_argument, "{} is {}, but must have a size for each of {} ranks", name,
         to_text(sizes), ranks);
  }
  Parts parts;
  for (const std::int64_t size : sizes) {
    if (size < 0 || __builtin_add_overflow(parts.rows, size, &parts.rows) ||
        __builtin_mul_overflow(size, row.count, &parts.counts.emplace_back())) {
      fail(ErrorCode::invalid_argument, "{} is {}, which {}", name, to_text(sizes),
           size < 0 ? "has a negative size" : "overflows 64 bits");
    }
  }
  return parts;
}

void expect_whole(const Operand& input, std::string_view name, const Parts& parts) {
  if (input.shape().front() == parts.rows) return;
  input.refuse(fmt::format("has the shape {}, but {} add up to {}", to_text(input.shape()), name,
                           parts.rows));
}

Transfer all_gather_v(Call& call, const Tensor& input, const Shape& sizes) {
  Transfer transfer(call, input);
  const Operand& part = transfer.input();
  const Elements row = moved(part, part.row_count());
  Parts parts = parts_of(call, "sizes", sizes, row);
  const int rank = call.communicator().rank();
  if (part.shape().front() != sizes[rank]) {
    part.refuse(fmt::format("has the shape {}, but sizes[{}] is {}", to_text(part.shape()), rank,
                            sizes[rank]));
  }
  transfer.set_first_size(parts.rows);
  transfer.let_first_sizes_differ();
  transfer.set_collective(
      [counts = std::move(parts.counts), row](Communicator& comm, const void* from, void* to,
                                              Stream stream, const CallOptions& options) {
        comm.all_gather_v(from, to, counts, row.type, stream, options);
      });
  return transfer;
}

Transfer reduce_scatter_v(Call& call, const Tensor& input, const Shape& sizes, const Text& op,
                          double scale) {
  Transfer transfer(call, input);
  const Elements row = reduced(transfer.input(), transfer.input().row_count());
  Parts parts = parts_of(call, "sizes", sizes, row);
  expect_whole(transfer.input(), "sizes", parts);
  call.set_op(op.value, scale);
  transfer.set_first_size(sizes[call.communicator().rank()]);
  transfer.let_first_sizes_differ();
  transfer.set_collective(
      [counts = std::move(parts.counts), row](Communicator& comm, const void* from, void* to,
                                              Stream stream, const CallOptions& options) {
        comm.reduce_scatter_v(from, to, counts, row.type, stream, options);
      });
  return transfer;
}

/// The result's shape depends on the rank, and the ranks share their caches of compiled code. So
/// the rank is an argument, as the number of ranks is elsewhere.
Tensor reduce_scatter_v_on_rank(Call& call, const Tensor& input, const Shape& sizes,
                                std::int64_t rank, const Text& op, double scale) {
  const Transfer transfer = reduce_scatter_v(call, input, sizes, op, scale);
  if (const int own = call.communicator().rank(); rank != own) {
    fail(ErrorCode::invalid_argument, "rank is {}, but this is rank {} of the group", rank, own);
  }
  return transfer.into_new();
}

Transfer all_to_all_v(Call& call, const Tensor& input, const Shape& send_sizes,
                      const Shape& recv_sizes) {
  Transfer transfer(call, input);
  const Elements row = moved(transfer.input(), transfer.input().row_count());
  Parts sent = parts_of(call, "send_sizes", send_sizes, row);
  Parts received = parts_of(call, "recv_sizes", recv_sizes, row);
  expect_whole(transfer.input(), "send_sizes", sent);
  transfer.set_first_size(received.rows);
  transfer.let_first_sizes_differ();
  transfer.set_collective([send_counts = std::move(sent.counts),
                           recv_counts = std::move(received.counts),
                           row](Communicator& comm, const void* from, void* to, Stream stream,
                                const CallOptions& options) {
    comm.all_to_all_v(from, send_counts, to, recv_counts, row.type, stream, options);
  });
  return transfer;
}

}  // namespace

void add_uneven_collectives(CollectiveOperators& operators) {
  add_both_forms<all_gather_v>(operators, "all_gather_v", "SymInt[] sizes, *,");
  add_both_forms<all_to_all_v>(operators, "all_to_all_v",
                               "SymInt[] send_sizes, SymInt[] recv_sizes, *,");
  operators.add<reduce_scatter_v_on_rank>(
      "reduce_scatter_v",
      "Tensor input, SymInt[] sizes, int rank, str op='sum', *, float scale=1.0,", "Tensor");
  add_out_form<reduce_scatter_v>(operators, "reduce_scatter_v",
                                 "SymInt[] sizes, str op='sum', *, float scale=1.0,");
}

}  // namespace ub::pytorch
