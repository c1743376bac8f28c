// Tensor-parallel MLP blocks in a pipeline of two stages, checked against the CPU.
//
//     mpirun -n 4 mlp_block
//
// Each stage is a group of MPI_Comm_split, with a manager of its own. A block is two GEMMs, of
// which the second writes straight into a region, and one fused call. The residual stays sharded
// from block to block, and is gathered for the next stage. A stage is one CUDA graph.

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <userbuffers/mpi.hpp>
#include <userbuffers/userbuffers.hpp>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Number = __nv_bfloat16;
using Matrix = std::vector<Number>;  // Row-major.

constexpr std::size_t tokens = 13;
constexpr std::size_t hidden = 512;
constexpr std::size_t inner = 256;  // Of each rank.
constexpr int blocks_per_stage = 2;
constexpr float epsilon = 1e-5F;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}
void check(cublasStatus_t result) {
  if (result != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasLtGetStatusString(result));
}

Matrix random_matrix(std::size_t count, float spread, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, spread);
  Matrix matrix(count);
  std::ranges::generate(matrix, [&] { return __float2bfloat16(normal(random)); });
  return matrix;
}

// A stand-in for a checkpoint. A weight matrix has a row for each output.
Matrix up_weight(int block, int shard) {
  return random_matrix(inner * hidden, 0.04F, 64 * block + shard);
}
Matrix down_weight(int block, int shard) {
  return random_matrix(hidden * inner, 0.04F, 64 * block + 32 + shard);
}
Matrix norm_weight(int block) { return random_matrix(hidden, 1, 1000 + block); }

/// `y = x * transpose(weight)` for all tokens, with an activation.
class Linear {
 public:
  Linear(std::size_t inputs, std::size_t outputs, cublasLtEpilogue_t activation) {
    constexpr cublasOperation_t transpose = CUBLAS_OP_T;
    const auto layout = [](cublasLtMatrixLayout_t& result, std::size_t lines, std::size_t width) {
      check(cublasLtMatrixLayoutCreate(&result, CUDA_R_16BF, width, lines,
                                       static_cast<std::int64_t>(width)));
    };
    check(cublasLtCreate(&cublas_));
    check(cublasLtMatmulDescCreate(&matmul_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check(cublasLtMatmulDescSetAttribute(matmul_, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                         sizeof transpose));
    check(cublasLtMatmulDescSetAttribute(matmul_, CUBLASLT_MATMUL_DESC_EPILOGUE, &activation,
                                         sizeof activation));
    layout(weight_, outputs, inputs);
    layout(x_, tokens, inputs);
    layout(y_, tokens, outputs);
  }
  Linear(const Linear&) = delete;
  Linear& operator=(const Linear&) = delete;
  ~Linear() {
    for (cublasLtMatrixLayout_t layout : {weight_, x_, y_}) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(matmul_);
    cublasLtDestroy(cublas_);
  }

  void operator()(const ub::Region& x, const ub::Region& weight, const ub::Region& y,
                  cudaStream_t stream) const {
    constexpr float one = 1;
    constexpr float zero = 0;
    check(cublasLtMatmul(cublas_, matmul_, &one, weight.data(), weight_, x.data(), x_, &zero,
                         y.data(), y_, y.data(), y_, nullptr, nullptr, 0, stream));
  }

 private:
  cublasLtHandle_t cublas_ = nullptr;
  cublasLtMatmulDesc_t matmul_ = nullptr;
  cublasLtMatrixLayout_t weight_ = nullptr;
  cublasLtMatrixLayout_t x_ = nullptr;
  cublasLtMatrixLayout_t y_ = nullptr;
};

/// What goes from one stage to the next.
struct Activations {
  Matrix normed;
  Matrix residual;
};

/// Runs one stage's blocks on a tensor-parallel group.
void run_stage(MPI_Comm group, int stage, Activations& state) {
  ub::UserBuffersManager manager{ub::mpi_bootstrap(group), {.device = ub::Device::local_rank()}};
  ub::Communicator comm{manager};
  check(cudaSetDevice(manager.device()));
  cudaStream_t stream = nullptr;  // Never destroyed: it has to outlive every region.
  check(cudaStreamCreate(&stream));
  const auto upload = [&](const Matrix& matrix) {
    ub::Region region = manager.allocate(matrix.size() * sizeof(Number), stream);
    check(cudaMemcpyAsync(region.data(), matrix.data(), region.size(), cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    return region;
  };
  struct Weights {
    ub::Region up, down, norm;
  };
  std::vector<Weights> blocks;
  for (int block = stage * blocks_per_stage; block < (stage + 1) * blocks_per_stage; ++block) {
    blocks.push_back({upload(up_weight(block, comm.rank())),
                      upload(down_weight(block, comm.rank())), upload(norm_weight(block))});
  }
  const Linear up(hidden, inner, CUBLASLT_EPILOGUE_RELU);
  const Linear down(inner, hidden, CUBLASLT_EPILOGUE_DEFAULT);
  const ub::Region normed = upload(state.normed);
  const ub::Region residual = upload(state.residual);
  Number* shard = static_cast<Number*>(residual.data()) + comm.owned_rows(tokens).first * hidden;

  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  for (const Weights& block : blocks) {
    // These belong to the graph, and each block reuses the space of the one before.
    const ub::Region activated = manager.allocate(tokens * inner * sizeof(Number), stream);
    const ub::Region partial = manager.allocate(tokens * hidden * sizeof(Number), stream);
    up(normed, block.up, activated, stream);
    down(activated, block.down, partial, stream);
    comm.all_reduce_rms_norm({.rows = tokens,
                              .hidden = hidden,
                              .type = ub::DataType::bf16,
                              .input = partial.data(),
                              .residual = shard,
                              .residual_out = shard,
                              .sharded_residual = true,
                              .weight = block.norm.data(),
                              .epsilon = epsilon,
                              .output = normed.data()},
                             stream);
  }
  comm.all_gather_rows(shard, residual.data(), tokens, hidden, ub::DataType::bf16, stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, 0));

  check(cudaGraphLaunch(executable, stream));
  comm.synchronize(stream);
  check(cudaMemcpy(state.normed.data(), normed.data(), normed.size(), cudaMemcpyDefault));
  check(cudaMemcpy(state.residual.data(), residual.data(), residual.size(), cudaMemcpyDefault));
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
}

void run_block_on_cpu(int block, int shards, Activations& state) {
  const auto dot = [](const Number* x, const Number* y, std::size_t count) {
    float sum = 0;
    for (std::size_t i = 0; i < count; ++i) sum += float{x[i]} * float{y[i]};
    return sum;
  };
  std::vector<float> sums(state.residual.begin(), state.residual.end());
  for (int shard = 0; shard < shards; ++shard) {
    const Matrix up = up_weight(block, shard);
    const Matrix down = down_weight(block, shard);
    Matrix activated(inner);
    for (std::size_t row = 0; row < tokens * hidden; row += hidden) {
      for (std::size_t i = 0; i < inner; ++i) {
        activated[i] = std::max(dot(&state.normed[row], &up[i * hidden], hidden), 0.0F);
      }
      for (std::size_t i = 0; i < hidden; ++i)
        sums[row + i] += dot(activated.data(), &down[i * inner], inner);
    }
  }
  std::ranges::copy(sums, state.residual.begin());
  const Matrix weight = norm_weight(block);
  for (std::size_t row = 0; row < tokens * hidden; row += hidden) {
    const Number* values = &state.residual[row];
    const float root = std::sqrt(dot(values, values, hidden) / hidden + epsilon);
    for (std::size_t i = 0; i < hidden; ++i)
      state.normed[row + i] = float{values[i]} / root * float{weight[i]};
  }
}

void expect_close(const Matrix& seen, const Matrix& right) {
  for (std::size_t i = 0; i < seen.size(); ++i) {
    const float allowed = 0.1F + 0.03F * std::abs(float{right[i]});  // bf16, rounded elsewhere.
    if (std::abs(float{seen[i]} - float{right[i]}) <= allowed) continue;
    throw std::runtime_error("element " + std::to_string(i) + " differs from the CPU's");
  }
}

void run() {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size % 2 != 0) throw std::runtime_error("two stages need an even number of ranks");
  const int shards = size / 2;
  const int stage = rank / shards;
  MPI_Comm group = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, stage, rank, &group);

  const Activations first{random_matrix(tokens * hidden, 1, 2000),
                          random_matrix(tokens * hidden, 1, 2001)};
  Activations state = first;
  constexpr int count = tokens * hidden;
  for (Matrix* matrix : {&state.normed, &state.residual}) {
    if (stage == 1)
      MPI_Recv(matrix->data(), count, MPI_UINT16_T, rank - shards, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
  }
  run_stage(group, stage, state);
  for (Matrix* matrix : {&state.normed, &state.residual}) {
    if (stage == 0) MPI_Send(matrix->data(), count, MPI_UINT16_T, rank + shards, 0, MPI_COMM_WORLD);
  }
  MPI_Comm_free(&group);

  Activations right = first;
  for (int block = 0; block < (stage + 1) * blocks_per_stage; ++block)
    run_block_on_cpu(block, shards, right);
  expect_close(state.normed, right.normed);
  expect_close(state.residual, right.residual);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) std::cout << "2 stages of " << shards << " ranks: right on every rank\n";
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
