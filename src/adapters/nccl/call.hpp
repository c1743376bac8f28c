#pragma once

// One of NCCL's calls that move data: whether it is carried, and how it runs either way.

#include <cstddef>
#include <memory>
#include <span>

#include "adapters/nccl/side_table.hpp"

namespace ub::detail::stand_in {

struct Call {
  Kind kind{};
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  int type = 0;
  int op = 0;
  int root = 0;  ///< Or the peer.
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  const CallConfig* config = nullptr;

  [[nodiscard]] bool is_message() const { return kind == Kind::send || kind == Kind::recv; }
};

/// It goes only by what all ranks of a valid program pass alike, and never by a buffer or a stream.
Verdict judge(const Call& call, const Entry& entry, const Carrier& carrier);

/// Throws for a null buffer that this rank needs.
void check_buffers(const Call& call, const Carrier& carrier);

/// Runs a collective on our kernels.
void carry(const Call& call, Carrier& carrier);
/// Runs sends and receives on our kernels, all at once and on the first one's stream.
void carry_messages(std::span<const Call> calls, Carrier& carrier);

/// Precedes a forwarded collective. The ranks then still learn of a peer that is dead or makes
/// another call, and NCCL's kernel follows the earlier calls of ours.
void announce(const Call& call, Carrier& carrier);
/// Gives the call to NCCL.
Result forward(const Call& call);

/// Points the call at a copy of its config, which lives as long as the result. The caller's own is
/// valid only during the call, and a group forwards later.
std::shared_ptr<void> keep_config(Call& call);

}  // namespace ub::detail::stand_in
