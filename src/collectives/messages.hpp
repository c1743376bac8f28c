#pragma once

// How the host makes the messages of protocol/fifo/messages.hpp.

#include "collectives/call_builder.hpp"
#include "protocol/fifo/messages.hpp"

namespace ub::detail {

/// For a FIFO's `end`. `location` is the buffer's word in a header, and `signature` is what the two
/// ends must agree on.
inline Message message_at(int end, const Team& team, const Buffer& buffer, Word location,
                          const Signature& signature) {
  const Signature::Words words = signature.encode();
  if (peer_at(end) == team.rank) location = 0;
  if (peer_at(end) >= team.size) location = staged;
  return {.data = buffer.pointer(),
          .bytes = buffer.bytes,
          .location = buffer.bytes == 0 ? staged : location,
          .id = 0,
          .poison = poison_of(signature.type),
          .count = words[field::count],
          .tag = words[field::tag],
          .kind = static_cast<std::uint32_t>(words[field::kind]),
          .digest = static_cast<std::uint32_t>(words[field::digest]),
          .later_refusals = 0};
}

}  // namespace ub::detail
