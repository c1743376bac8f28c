// Dispatch and combine as operators, each functional and with outputs.

#include <array>
#include <tuple>
#include <utility>
#include <vector>

#include "adapters/torch/expert_layout.hpp"
#include "adapters/torch/operators.hpp"
#include "base/fail.hpp"

namespace ub::pytorch {
namespace {

using detail::fail;
using Tensors = std::vector<Tensor>;

/// What both calls learn from `expert_ids`, the number of experts and the capacity.
class Exchange {
 public:
  Exchange(const Call& call, const Tensor& expert_ids, std::int64_t experts, std::int64_t capacity)
      : ids_(call.group(), "expert_ids", expert_ids),
        id_type_(ids_.expect_type({DataType::i32, DataType::i64})) {
    if (ids_.shape().size() != 2) {
      ids_.refuse(
          fmt::format("has the shape {}, but must have (tokens, top_k)", to_text(ids_.shape())));
    }
    layout_ = expert_layout(experts, capacity, ids_.shape().back());
    if (tokens() > capacity) {
      ids_.refuse(fmt::format("has {} tokens, but the capacity is {}", tokens(), capacity));
    }
    routing_shape_ = {routing_size(call.communicator(), layout_)};
    received_rows_ = capacity * call.communicator().world_size();
  }

  [[nodiscard]] const Operand& ids() const { return ids_; }
  [[nodiscard]] DataType id_type() const { return id_type_; }
  [[nodiscard]] const ExpertLayout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t tokens() const { return ids_.shape().front(); }
  [[nodiscard]] std::int64_t received_rows() const { return received_rows_; }
  [[nodiscard]] ShapeView routing_shape() const { return routing_shape_; }

 private:
  Operand ids_;
  DataType id_type_;
  ExpertLayout layout_;
  std::array<std::int64_t, 1> routing_shape_{};
  std::int64_t received_rows_ = 0;
};

Dtype routing_dtype() { return Dtype::of(DataType::i64); }

/// Of a tensor that has a row for each token that every rank may send.
std::int64_t capacity_of(const Call& call, const Operand& received) {
  const int ranks = call.communicator().world_size();
  received.expect_dimensions();
  const std::int64_t rows = received.shape().front();
  if (rows > 0 && rows % ranks == 0) return rows / ranks;
  received.refuse(
      fmt::format("has the shape {}, but its first size must be {} ranks times the capacity",
                  to_text(received.shape()), ranks));
}

/// A dispatch whose inputs have been checked, and whose outputs are still to be found.
class Dispatch {
 public:
  Dispatch(Call& call, const Tensors& inputs, const Tensor& expert_ids, std::int64_t experts,
           std::int64_t capacity)
      : call_(call),
        exchange_(call, expert_ids, experts, capacity),
        inputs_(operands_of(call.group(), "inputs", inputs)) {
    if (std::ssize(inputs) > DispatchArguments::max_payloads) {
      fail(ErrorCode::invalid_argument, "inputs has {} tensors, but may have {} at most",
           inputs.size(), DispatchArguments::max_payloads);
    }
    for (const Operand& input : inputs_) {
      input.expect_shape(input.with_first_size(exchange_.tokens()));
    }
  }

  [[nodiscard]] std::tuple<Tensors, Tensor, Tensor> into_new() {
    Tensors outputs;
    for (const Operand& input : inputs_) {
      outputs.push_back(new_received(input));
      arguments_.payloads[outputs.size() - 1].output = outputs.back().data_ptr();
    }
    Tensor received_ids = new_received(exchange_.ids());
    Tensor routing = call_.new_result(exchange_.ids(), routing_dtype(), exchange_.routing_shape());
    run(received_ids.data_ptr(), routing.data_ptr());
    return {std::move(outputs), std::move(received_ids), std::move(routing)};
  }

  void into(const Tensors& outputs, const Operand& received_ids, const Tensor& routing) {
    if (outputs.size() != inputs_.size()) {
      fail(ErrorCode::invalid_argument, "outputs has {} tensors, but inputs has {}", outputs.size(),
           inputs_.size());
    }
    const std::vector<Operand> operands = operands_of(call_.group(), "outputs", outputs);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      arguments_.payloads[i].output = given_received(inputs_[i], operands[i]);
    }
    void* ids = given_received(exchange_.ids(), received_ids);
    run(ids, Operand(call_.group(), "routing", routing)
                 .writable(routing_dtype(), exchange_.routing_shape()));
  }

 private:
  [[nodiscard]] Tensor new_received(const Operand& sent) const {
    return call_.new_result(sent, sent.dtype(), sent.with_first_size(exchange_.received_rows()));
  }

  [[nodiscard]] void* given_received(const Operand& sent, const Operand& received) const {
    return received.writable(sent.dtype(), sent.with_first_size(exchange_.received_rows()));
  }

  void run(void* received_ids, void* routing) {
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Operand& input = inputs_[i];
      arguments_.payloads[i].input = call_.read(input);
      arguments_.payloads[i].row_bytes = input.row_count() * input.dtype().size();
      call_.agree_on(input.dtype(), input.row_shape());
    }
    arguments_.layout = exchange_.layout();
    arguments_.tokens = exchange_.tokens();
    arguments_.expert_ids = call_.read(exchange_.ids());
    arguments_.id_type = exchange_.id_type();
    arguments_.received_ids = received_ids;
    arguments_.routing = routing;
    call_.launch([&](Communicator& comm, Stream stream, const CallOptions& options) {
      comm.dispatch(arguments_, stream, options);
    });
  }

  Call& call_;
  Exchange exchange_;
  std::vector<Operand> inputs_;
  DispatchArguments arguments_;
};

std::tuple<Tensors, Tensor, Tensor> dispatch(Call& call, const Tensors& inputs,
                                             const Tensor& expert_ids, std::int64_t experts,
                                             std::int64_t capacity, std::int64_t world_size) {
  call.check_world_size(world_size);
  return Dispatch(call, inputs, expert_ids, experts, capacity).into_new();
}

void dispatch_out(Call& call, const Tensors& inputs, const Tensor& expert_ids,
                  const Tensors& outputs, const Tensor& received_ids, const Tensor& routing,
                  std::int64_t experts) {
  const Operand received(call.group(), "received_ids", received_ids);
  Dispatch(call, inputs, expert_ids, experts, capacity_of(call, received))
      .into(outputs, received, routing);
}

/// `find_output(input, shape)` gives the output's address, once the inputs have been checked.
template <class FindOutput>
void run_combine(Call& call, const Tensor& input, const Tensor& routing, const Tensor& expert_ids,
                 std::int64_t experts, FindOutput find_output) {
  const Operand rows(call.group(), "input", input);
  const DataType type = rows.expect_type({DataType::f32, DataType::f16, DataType::bf16});
  const Exchange exchange(call, expert_ids, experts, capacity_of(call, rows));
  const Operand routes(call.group(), "routing", routing);
  routes.expect(routing_dtype(), exchange.routing_shape());
  const CombineArguments arguments{
      .layout = exchange.layout(),
      .tokens = static_cast<std::size_t>(exchange.tokens()),
      .routing = call.read(routes),
      .input = call.read(rows),
      .output = find_output(rows, rows.with_first_size(exchange.tokens())),
      .hidden = rows.row_count(),
      .type = type,
  };
  call.agree_on(rows.dtype(), rows.row_shape());
  call.launch([&](Communicator& comm, Stream stream, const CallOptions& options) {
    comm.combine(arguments, stream, options);
  });
}

Tensor combine(Call& call, const Tensor& input, const Tensor& routing, const Tensor& expert_ids,
               std::int64_t experts) {
  Tensor output;
  run_combine(call, input, routing, expert_ids, experts, [&](const Operand& rows, ShapeView shape) {
    output = call.new_result(rows, rows.dtype(), shape);
    return output.data_ptr();
  });
  return output;
}

void combine_out(Call& call, const Tensor& input, const Tensor& output, const Tensor& routing,
                 const Tensor& expert_ids, std::int64_t experts) {
  run_combine(call, input, routing, expert_ids, experts, [&](const Operand& rows, ShapeView shape) {
    return Operand(call.group(), "output", output).writable(rows.dtype(), shape);
  });
}

}  // namespace

void add_expert_exchange(CollectiveOperators& operators) {
  operators.add<dispatch>(
      "dispatch",
      "Tensor[] inputs, Tensor expert_ids, int experts, int capacity, int world_size, *,",
      "(Tensor[], Tensor, Tensor)");
  operators.add_out<dispatch_out>("dispatch_out",
                                  "Tensor[] inputs, Tensor expert_ids, Tensor(a!)[] outputs, "
                                  "Tensor(b!) received_ids, Tensor(c!) routing, int experts, *,");
  operators.add<combine>(
      "combine", "Tensor input, Tensor routing, Tensor expert_ids, int experts, *,", "Tensor");
  operators.add_out<combine_out>(
      "combine_out",
      "Tensor input, Tensor(a!) output, Tensor routing, Tensor expert_ids, int experts, *,");
}

}  // namespace ub::pytorch
