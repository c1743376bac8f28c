#pragma once

// The arguments of `Communicator::dispatch` and `combine`, for a mixture of experts.
//
// With R ranks and a capacity of T tokens, each rank receives into buffers of R * T rows. Token t
// of rank r always lands in row r * T + t, on every rank that has one of its experts.

#include <array>
#include <cstddef>

#include <userbuffers/types.hpp>

namespace ub {

/// Ranks must agree on all of it.
struct ExpertLayout {
  /// The most tokens that one rank dispatches in a call, from 1 to 2^20.
  std::size_t capacity = 0;
  /// Of all ranks together, from 1 to 2^20. A rank has those of
  /// `Communicator::owned_rows(experts)`.
  int experts = 0;
  int top_k = 0;  ///< The expert ids of a token, from 1 to 64.
};

/// Data that travels with each token, such as its hidden state, its weights or its FP8 scales.
struct Payload {
  const void* input = nullptr;  ///< A row for each of this rank's tokens.
  /// R * T rows. Those that no token lands in are left as they are.
  void* output = nullptr;
  std::size_t row_bytes = 0;  ///< At most 2^24, and alike on all ranks. 0 for an unused payload.
};

/// No output may overlap any other buffer.
struct DispatchArguments {
  static constexpr int max_payloads = 4;

  ExpertLayout layout{};
  std::size_t tokens = 0;  ///< Of this rank, from 0 to the capacity. Ranks may differ.
  /// `tokens` rows of `top_k` ids. An id of -1 is skipped, and ids may repeat. Any other id that is
  /// not an expert's fails the communicator with `invalid_argument`.
  const void* expert_ids = nullptr;
  /// R * T rows of `top_k` ids. A row has all ids of its token, as they were sent. Every other row
  /// has -1 throughout.
  void* received_ids = nullptr;
  DataType id_type = DataType::i32;  ///< `i32` or `i64`. Both buffers are aligned to it.
  std::array<Payload, max_payloads> payloads{};
  /// `Communicator::routing_bytes(layout)` bytes, aligned to 8. The call notes there where each
  /// token went and which rows were filled. It is the handle that `combine` takes.
  void* routing = nullptr;
};

/// `output` overlaps no other buffer.
struct CombineArguments {
  ExpertLayout layout{};          ///< As in the dispatch.
  std::size_t tokens = 0;         ///< As in the dispatch.
  const void* routing = nullptr;  ///< All ranks pass those of the same dispatch.
  /// R * T rows of `hidden` elements: for each token that this rank received, the weighted sum of
  /// this rank's experts. The other rows are never read.
  const void* input = nullptr;
  /// `tokens` rows. Each is the sum of the rows that the token's ranks computed, added in fp32 in
  /// rank order and rounded once. A token that went nowhere gets zeros.
  void* output = nullptr;
  std::size_t hidden = 0;  ///< From 1, and at most 2^24 bytes.
  DataType type{};         ///< `f32`, `f16` or `bf16`.
};

}  // namespace ub
