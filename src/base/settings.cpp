#include "base/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <numeric>

#include "base/fail.hpp"
#include "base/limits.hpp"
#include "base/names.hpp"
#include "base/quantities.hpp"

namespace ub::detail {
namespace {

using std::chrono::milliseconds;

constexpr std::string_view prefix = "USERBUFFERS_";
/// Only the Python package or `ub-run` reads these, so they have no row in the table.
constexpr std::array other_variables{"USERBUFFERS_PLUGIN", "USERBUFFERS_RUN_MAX_SIZE",
                                     "USERBUFFERS_RUN_REPORT"};

/// Values from code are spelt as text too, so that one parser checks every source.
struct Setting {
  /// Between a member of ManagerOptions and its text.
  struct Spelling {
    std::function<std::optional<std::string>(const ManagerOptions&)> from_code;
    std::function<void(const std::string& checked_text, ManagerOptions&)> to_code;
  };

  std::string_view name;
  std::string_view fallback;
  std::string accepts;
  std::string_view meaning;
  Spelling spelling;
  std::function<bool(std::string_view, Settings&)> parse;
};

template <class Value, class Spell, class Read>
Setting::Spelling spelt(std::optional<Value> ManagerOptions::* member, Spell spell, Read read) {
  return {[=](const ManagerOptions& options) -> std::optional<std::string> {
            const std::optional<Value>& value = options.*member;
            if (!value) return std::nullopt;
            return spell(*value);
          },
          [=](const std::string& text, ManagerOptions& options) { options.*member = read(text); }};
}

template <class Enum>
Setting one_of(std::string_view name, std::string_view fallback, std::string_view meaning,
               std::optional<Enum> ManagerOptions::* option, Enum Settings::* member) {
  std::string accepts;
  for (const std::string_view value : names_of(Enum{})) {
    accepts += fmt::format("{}{}", accepts.empty() ? "" : ", ", value);
  }
  const auto read = [](std::string_view text) { return value_named<Enum>(normalized(text)); };
  const auto parse = [=](std::string_view text, Settings& settings) {
    const std::optional<Enum> value = read(text);
    if (value) settings.*member = *value;
    return value.has_value();
  };
  return {name, fallback, accepts, meaning, spelt(option, name_of<Enum>, read), parse};
}

bool parse_device(std::string_view text, Settings& settings) {
  using Kind = DeviceChoice::Kind;
  const std::string word = normalized(text);
  if (word == "current" || word == "local-rank") {
    settings.device = {word == "current" ? Kind::current : Kind::local_rank, 0, ""};
  } else if (const auto digits = uuid_digits(word)) {
    settings.device = {Kind::uuid, 0, *digits};
  } else if (const auto ordinal = parse_count(word)) {
    settings.device = {Kind::ordinal, *ordinal, ""};
  } else {
    return false;
  }
  return true;
}

bool parse_node_id(std::string_view text, Settings& settings) {
  settings.node_id = normalized(text) == "auto" ? "" : text;
  return text.size() <= max_node_id_length;
}

bool parse_heap_size(std::string_view text, Settings& settings) {
  const auto size = parse_size(text);
  settings.heap_size = size.value_or(0);
  return size && *size <= max_bytes;
}

bool parse_timeout(std::string_view text, Settings& settings) {
  settings.timeout = parse_duration(text).value_or(milliseconds(0));
  return settings.timeout > milliseconds(0) && settings.timeout <= std::chrono::years(1);
}

bool parse_max_blocks(std::string_view text, Settings& settings) {
  settings.max_blocks = parse_count(text);
  const int blocks = settings.max_blocks.value_or(0);
  return normalized(text) == "auto" || (blocks >= 1 && blocks <= max_grid);
}

bool parse_tuning_table(std::string_view text, Settings& settings) {
  settings.tuning_table = normalized(text) == "none" ? "" : text;
  return true;
}

const std::vector<Setting>& table() {
  using Options = ManagerOptions;
  const auto number = [](auto value) { return std::to_string(value); };
  constexpr std::identity as_it_is;
  // Never destroyed, so that a manager can be made while the process exits.
  static const auto& settings = *new std::vector<Setting>{
      one_of("BACKEND", "auto", "where the heap lives and collectives run", &Options::backend,
             &Settings::backend),
      {"DEVICE", "current", "current, local-rank, an ordinal, a UUID", "this rank's GPU",
       // Any of a device's spellings passes through as it is.
       spelt(&Options::device, std::mem_fn(&Device::text), Device::uuid), parse_device},
      one_of("MAPPING", "auto", "how a node's ranks map each other's memory", &Options::mapping,
             &Settings::mapping),
      one_of("NETWORK", "auto", "how other nodes are reached", &Options::network,
             &Settings::network),
      {"NODE_ID", "auto", fmt::format("auto, a name of up to {} bytes", max_node_id_length),
       "the node that this rank is on", spelt(&Options::node_id, as_it_is, as_it_is),
       parse_node_id},
      {"HEAP_SIZE", "256M", "a size such as 64M or 1.5 GiB, up to 256T", "the heap's first segment",
       spelt(&Options::heap_size, number, parse_size), parse_heap_size},
      {"TIMEOUT", "300s", "a time such as 500ms, 30s or 5min, from 1ms to a year",
       "the longest wait for a peer", spelt(&Options::timeout, format_duration, parse_duration),
       parse_timeout},
      one_of("ALGORITHM", "auto", "the collectives' algorithm", &Options::algorithm,
             &Settings::algorithm),
      {"MAX_BLOCKS", "auto", fmt::format("auto, 1 to {}", max_grid),
       "the most thread blocks that a call takes", spelt(&Options::max_blocks, number, parse_count),
       parse_max_blocks},
      one_of("LOG", "warnings", "what goes to standard error", &Options::log, &Settings::log),
      {"TUNING_TABLE", "none", "none, the path of a file", "what `ub-bench tune` has measured",
       spelt(&Options::tuning_table, as_it_is, as_it_is), parse_tuning_table},
  };
  return settings;
}

std::string variable_of(const Setting& setting) {
  return fmt::format("{}{}", prefix, setting.name);
}

std::string member_of(const Setting& setting) {
  std::string member = normalized(setting.name);
  std::ranges::replace(member, '-', '_');
  return member;
}

void apply_option(const Setting& setting, std::string_view text, Settings& settings) {
  if (setting.parse(text, settings)) return;
  fail(ErrorCode::invalid_argument, "the option {} is \"{}\", but takes: {}", member_of(setting),
       text, setting.accepts);
}

bool apply_code(const Setting& setting, const ManagerOptions& options, Settings& settings) {
  const auto text = setting.spelling.from_code(options);
  if (text) apply_option(setting, *text, settings);
  return text.has_value();
}

void resolve(const Setting& setting, const ManagerOptions& options, Settings& settings) {
  if (apply_code(setting, options, settings)) return;
  const std::string text = from_environment(setting.name).value_or(std::string(setting.fallback));
  if (!setting.parse(text, settings)) {
    fail(ErrorCode::invalid_argument, "{} is \"{}\", but takes: {}", variable_of(setting), text,
         setting.accepts);
  }
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (character == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> uuid_digits(std::string_view text) {
  std::string digits = normalized(text);
  if (digits.starts_with("gpu-") || digits.starts_with("mig-")) digits.erase(0, 4);
  std::erase(digits, '-');
  if (digits.size() != 32 || digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return std::nullopt;
  }
  return digits;
}

std::optional<std::string> from_environment(std::string_view name) {
  const char* value = std::getenv(fmt::format("{}{}", prefix, name).c_str());
  if (value == nullptr || normalized(value).empty()) return std::nullopt;
  return value;
}

void default_to_local_rank(ManagerOptions& options) {
  if (!options.device && !from_environment("DEVICE")) options.device = Device::local_rank();
}

Settings resolve_settings(const ManagerOptions& options) {
  Settings settings;
  for (const Setting& setting : table()) resolve(setting, options, settings);
  return settings;
}

ManagerOptions parse_options(const std::map<std::string, std::string>& texts) {
  ManagerOptions options;
  for (const auto& [name, text] : texts) {
    const auto setting = std::ranges::find(table(), name, member_of);
    if (setting == table().end()) fail(ErrorCode::invalid_argument, "{} is no option", name);
    Settings unused;
    apply_option(*setting, text, unused);
    setting->spelling.to_code(text, options);
  }
  return options;
}

Settings override_settings(Settings settings, const ManagerOptions& options) {
  for (const Setting& setting : table()) apply_code(setting, options, settings);
  return settings;
}

milliseconds setup_timeout(const ManagerOptions& options) {
  const Setting& setting = *std::ranges::find(table(), "TIMEOUT", &Setting::name);
  Settings settings;
  try {
    resolve(setting, options, settings);
  } catch (const Error&) {
    setting.parse(setting.fallback, settings);
  }
  return settings.timeout;
}

std::vector<SettingHelp> list_settings() {
  std::vector<SettingHelp> list;
  for (const Setting& setting : table()) {
    const auto value = from_environment(setting.name);
    list.push_back({variable_of(setting), value.value_or(std::string(setting.fallback)), !value,
                    setting.accepts, setting.meaning});
  }
  return list;
}

std::vector<std::string> misspelt_variables() {
  std::vector<std::string> known(other_variables.begin(), other_variables.end());
  for (const Setting& setting : table()) known.push_back(variable_of(setting));
  std::vector<std::string> warnings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view line = *entry;
    const std::string_view name = line.substr(0, line.find('='));
    const std::string folded = normalized(name);
    if (!folded.starts_with(normalized(prefix))) continue;
    const std::string& nearest = *std::ranges::min_element(
        known, {}, [&](const std::string& one) { return edit_distance(folded, normalized(one)); });
    if (name == nearest) continue;
    warnings.push_back(
        fmt::format("{} is not a setting and is ignored; the nearest is {}", name, nearest));
  }
  return warnings;
}

}  // namespace ub::detail
