#pragma once

#include <cstdint>

#include <userbuffers/communicator.hpp>

namespace ub::pytorch {

/// Throws for a number that its member cannot hold. The library checks the ranges themselves.
ExpertLayout expert_layout(std::int64_t experts, std::int64_t capacity, std::int64_t top_k);

/// The elements of a routing tensor. Its dtype is int64, which gives it the alignment that it
/// needs.
std::int64_t routing_size(const Communicator& communicator, const ExpertLayout& layout);

}  // namespace ub::pytorch
