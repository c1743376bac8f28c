#include "bootstrap/nodes.hpp"

#include <algorithm>

#include "base/format.hpp"

namespace ub::detail {
namespace {

int index_of(std::span<const int> values, int value) {
  return static_cast<int>(std::ranges::find(values, value) - values.begin());
}

}  // namespace

Nodes::Nodes(std::span<const int> labels, int rank) : rank_(rank) {
  for (const int label : labels) {
    const int next = world_size();
    const int lowest = index_of(labels, label);
    node_of_.push_back(lowest == next ? count() : node_of(lowest));
    if (lowest == next) members_.emplace_back();
    members_[node_of(next)].push_back(next);
  }
  seating_ = near();
  for (int other = 0; other < world_size(); ++other) {
    if (!is_near(other)) seating_.push_back(other);
    most_counterparts_ = std::max(most_counterparts_, static_cast<int>(counterparts(other).size()));
  }
}

bool Nodes::are_equal() const {
  return std::ranges::all_of(members_,
                             [this](const auto& one) { return one.size() == members(0).size(); });
}

int Nodes::place_of(int rank) const { return index_of(members(node_of(rank)), rank); }

int Nodes::seat_of(int rank) const { return index_of(seating_, rank); }

std::uint32_t Nodes::seats_of(std::uint32_t ranks) const {
  std::uint32_t seats = 0;
  for (int seat = 0; seat < world_size(); ++seat) seats |= (ranks >> rank_at(seat) & 1) << seat;
  return seats;
}

std::uint32_t Nodes::ranks_at(std::uint32_t seats) const {
  std::uint32_t ranks = 0;
  for (int seat = 0; seat < world_size(); ++seat) ranks |= (seats >> seat & 1) << rank_at(seat);
  return ranks;
}

int Nodes::delegate(int owner, int node) const {
  return members(node)[place_of(owner) % members(node).size()];
}

std::vector<int> Nodes::counterparts(int rank) const {
  std::vector<int> found;
  for (int other = 0; other < world_size(); ++other) {
    if (node_of(other) == node_of(rank)) continue;
    if (delegate(rank, node_of(other)) == other || delegate(other, node_of(rank)) == rank) {
      found.push_back(other);
    }
  }
  return found;
}

std::string Nodes::describe() const {
  std::string text;
  for (const std::vector<int>& node : members_) {
    if (!text.empty()) text += " |";
    for (const int rank : node) text += fmt::format("{}{}", text.empty() ? "" : " ", rank);
  }
  return text;
}

}  // namespace ub::detail
