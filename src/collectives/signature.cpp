#include "collectives/signature.hpp"

#include <fmt/core.h>

#include <utility>
#include <vector>

#include "base/names.hpp"

namespace ub::detail {

// NOLINTNEXTLINE(misc-use-anonymous-namespace): name_of finds it through its argument
static constexpr Names<1> names_of(Collective /*type*/) { return {"all_reduce"}; }

namespace {

/// In order of blame: the last two follow from the others.
std::vector<std::pair<std::string_view, std::string>> parts_of(const Signature& signature) {
  return {
      {"collective", name_of(signature.collective)},  {"type", name_of(signature.type)},
      {"count", std::to_string(signature.count)},     {"op", name_of(signature.options.op)},
      {"tag", std::to_string(signature.options.tag)}, {"algorithm", name_of(signature.algorithm)},
      {"grid", std::to_string(signature.grid)}};
}

}  // namespace

Signature::Words Signature::encode() const {
  const auto at = [](auto value, int shift) { return static_cast<Word>(value) << shift; };
  return {at(collective, 0) | at(type, 8) | at(options.op, 16) | at(algorithm, 24) | at(grid, 32),
          count, options.tag};
}

Signature Signature::decode(std::span<const Word, field::signature> words) {
  const Word kind = words[field::kind];
  return {static_cast<Collective>(kind & 0xff),
          static_cast<DataType>(kind >> 8 & 0xff),
          words[field::count],
          {static_cast<ReduceOp>(kind >> 16 & 0xff), words[field::tag]},
          static_cast<Algorithm>(kind >> 24 & 0xff),
          static_cast<int>(kind >> 32)};
}

std::string Signature::describe() const {
  return fmt::format("{}(count {}, {}, {}, tag {})", name_of(collective), count, name_of(type),
                     name_of(options.op), options.tag);
}

std::string describe_difference(int rank, const Signature& ours, int peer,
                                const Signature& theirs) {
  const auto our_parts = parts_of(ours);
  const auto their_parts = parts_of(theirs);
  std::size_t part = 0;
  while (part + 1 < our_parts.size() && our_parts[part] == their_parts[part]) ++part;
  return fmt::format("the {}: rank {} has {}, rank {} has {}", our_parts[part].first, rank,
                     our_parts[part].second, peer, their_parts[part].second);
}

}  // namespace ub::detail
