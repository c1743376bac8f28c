#include "adapters/torch/options.hpp"

#include "base/quantities.hpp"
#include "base/settings.hpp"
#include "bootstrap/group.hpp"

namespace ub::pytorch {

ManagerOptions parse_options(const OptionTexts& texts, const Bootstrap& bootstrap) {
  ManagerOptions options;
  if (texts.contains("timeout")) options.timeout = detail::parse_duration(texts.at("timeout"));
  detail::Group(bootstrap, detail::setup_timeout(options)).agree("reading its options", [&] {
    options = detail::parse_options(texts);
  });
  return options;
}

}  // namespace ub::pytorch
