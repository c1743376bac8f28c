#include "adapters/torch/options.hpp"

#include "adapters/torch/choice.hpp"
#include "base/settings.hpp"
#include "bootstrap/group.hpp"

namespace ub::pytorch {
namespace {

ManagerOptions parse_here(const OptionTexts& texts) {
  const auto take = [&]<class Enum>(const std::string& name, std::optional<Enum>& member) {
    if (texts.contains(name)) member = parse_choice<Enum>(name, texts.at(name));
  };
  const auto parse = [&](const std::string& name, auto parser, std::string_view accepts) {
    if (!texts.contains(name)) return decltype(parser("")){};
    auto value = parser(texts.at(name));
    if (value) return value;
    detail::fail(ErrorCode::invalid_argument, "{} is '{}', but takes: {}", name, texts.at(name),
                 accepts);
  };

  ManagerOptions options;
  take("backend", options.backend);
  take("mapping", options.mapping);
  take("network", options.network);
  take("algorithm", options.algorithm);
  take("log", options.log);
  options.heap_size = parse("heap_size", detail::parse_size, "bytes, or a size such as '64M'");
  options.timeout = parse("timeout", detail::parse_duration, "seconds, or a time such as '500ms'");
  options.max_blocks = parse("max_blocks", detail::parse_count, "a count");
  if (texts.contains("node_id")) options.node_id = texts.at("node_id");
  // Whichever kind of choice it is, the manager parses its text.
  if (texts.contains("device")) options.device = Device::uuid(texts.at("device"));
  return options;
}

}  // namespace

ManagerOptions parse_options(const OptionTexts& texts, const Bootstrap& bootstrap) {
  ManagerOptions options;
  if (texts.contains("timeout")) options.timeout = detail::parse_duration(texts.at("timeout"));
  detail::Group(bootstrap, detail::setup_timeout(options)).agree("reading its options", [&] {
    options = parse_here(texts);
  });
  return options;
}

}  // namespace ub::pytorch
