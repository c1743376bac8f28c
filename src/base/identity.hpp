#pragma once

#include <cstdint>
#include <string>

namespace ub::detail {

/// 64 bits that an outsider cannot guess.
std::uint64_t random_word();

/// Alike for the threads of this process, and for no other process, a forked child included.
std::uint64_t process_identity();

/// Alike for the processes of one kernel, whatever their containers.
std::string detect_machine();

/// Alike for processes that can reach each other's abstract Unix sockets.
std::string detect_node();

}  // namespace ub::detail
