#include "manager/blueprint.hpp"

#include <string>
#include <type_traits>

#include "base/fail.hpp"
#include "base/fixed_text.hpp"
#include "base/hash.hpp"
#include "bootstrap/group.hpp"
#include "config.hpp"

namespace ub::detail {
namespace {

/// It comes first, and must stay as it is, so that any version can name the one that wrote it.
struct Label {
  FixedText<24> version;
  std::uint64_t checksum;  ///< Of all that follows.
};

static_assert(std::has_unique_object_representations_v<Blueprint::Manager> &&
              std::has_unique_object_representations_v<Blueprint::Communicator>);

std::uint64_t checksum_of(std::string_view body) {
  return stable_hash(std::as_bytes(std::span(body)));
}

}  // namespace

std::vector<std::byte> Blueprint::encode() const {
  const std::string body = encode_records(std::vector{manager}) + encode_records(communicators);
  const std::string all =
      encode_records(std::vector{Label{FixedText<24>(UB_VERSION), checksum_of(body)}}) + body;
  const auto bytes = std::as_bytes(std::span(all));
  return {bytes.begin(), bytes.end()};
}

Blueprint Blueprint::decode(std::span<const std::byte> bytes) {
  const std::string_view all(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const auto labels = decode_records<Label>(all);
  if (all.size() < sizeof(Label) + sizeof(Manager) ||
      labels.front().checksum != checksum_of(all.substr(sizeof(Label)))) {
    fail(ErrorCode::invalid_argument, "these {} bytes are no blueprint, or a damaged one",
         bytes.size());
  }
  if (const std::string version = labels.front().version.str(); version != UB_VERSION) {
    fail(ErrorCode::mismatch, "the blueprint is of userbuffers {}, and this is {}", version,
         UB_VERSION);
  }
  const std::string_view body = all.substr(sizeof(Label));
  return {decode_records<Manager>(body).front(),
          decode_records<Communicator>(body.substr(sizeof(Manager)))};
}

}  // namespace ub::detail
