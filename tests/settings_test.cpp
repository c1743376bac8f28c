#include "base/settings.hpp"

#include "base/quantities.hpp"
#include "support/expectations.hpp"

namespace ub::test {
namespace {

using detail::resolve_settings;
using Kind = detail::DeviceChoice::Kind;

TEST(Settings, HaveTheirDefaults) {
  const detail::Settings settings = resolve_settings({});
  EXPECT_EQ(settings.backend, Backend::automatic);
  EXPECT_EQ(settings.device.kind, Kind::current);
  EXPECT_EQ(settings.heap_size, 256U << 20);
  EXPECT_EQ(settings.timeout, 300s);
  EXPECT_EQ(settings.algorithm, Algorithm::automatic);
  EXPECT_EQ(settings.max_blocks, std::nullopt);
  EXPECT_EQ(settings.log, LogLevel::warnings);
}

TEST(Settings, CodeWinsOverTheEnvironmentAndABlankVariableIsUnset) {
  const ScopedVariable size("USERBUFFERS_HEAP_SIZE", "1G");
  const ScopedVariable algorithm("USERBUFFERS_ALGORITHM", " Two_Shot\r");
  const ScopedVariable blank("USERBUFFERS_TIMEOUT", " ");
  EXPECT_EQ(resolve_settings({}).heap_size, 1U << 30);
  EXPECT_EQ(resolve_settings({.heap_size = 5}).heap_size, 5U);
  EXPECT_EQ(resolve_settings({}).algorithm, Algorithm::two_shot);
  EXPECT_EQ(resolve_settings({.algorithm = Algorithm::automatic}).algorithm, Algorithm::automatic);
  EXPECT_EQ(resolve_settings({}).timeout, 300s);
}

TEST(Settings, SizesAndTimesMayBeSpeltInTheUsualWays) {
  for (const char* text :
       {"64m", "64M", "64MB", "64 MiB", " 64mib ", "65536k", "67108864", "0.0625G", "64Mi"}) {
    EXPECT_EQ(detail::parse_size(text), 64U << 20) << text;
  }
  for (const char* text : {"90", "90s", "90 S", "1.5min", "1.5m", "90000ms", "0.025h"}) {
    EXPECT_EQ(detail::parse_duration(text), 90s) << text;
  }
  for (const char* text : {"", "M", ".", "-1", "1..5M", "1.2.3", "1,5G", "64 M B", "1e6", "0x10",
                           "12 parsecs", "99999999999999999999", "16777216T"}) {
    EXPECT_EQ(detail::parse_size(text), std::nullopt) << text;
  }
}

TEST(Settings, ADeviceIsAWordAnOrdinalOrAUuid) {
  EXPECT_EQ(resolve_settings({.device = Device::local_rank()}).device.kind, Kind::local_rank);
  EXPECT_EQ(resolve_settings({.device = Device::ordinal(3)}).device.ordinal, 3);
  const auto uuid = Device::uuid("GPU-0123ABCD-4567-89ab-cdef-0123456789ab");
  EXPECT_EQ(resolve_settings({.device = uuid}).device.uuid, "0123abcd456789abcdef0123456789ab");
}

TEST(Settings, ABadValueIsAnErrorThatNamesIt) {
  const std::vector<std::pair<std::string, std::string>> bad{
      {"BACKEND", "gpu"},  {"DEVICE", "-1"},      {"DEVICE", "GPU-12"},
      {"MAPPING", "shm"},  {"NETWORK", "tcp"},    {"NODE_ID", std::string(129, 'n')},
      {"HEAP_SIZE", "-5"}, {"HEAP_SIZE", "257T"}, {"TIMEOUT", "0"},
      {"TIMEOUT", "soon"}, {"TIMEOUT", "9999h"},  {"ALGORITHM", "ring"},
      {"MAX_BLOCKS", "0"}, {"MAX_BLOCKS", "257"}, {"MAX_BLOCKS", "8x"},
      {"LOG", "loud"}};
  for (const auto& [name, value] : bad) {
    const ScopedVariable variable("USERBUFFERS_" + name, value);
    EXPECT_TRUE(fails([] { resolve_settings({}); }, ErrorCode::invalid_argument,
                      {"USERBUFFERS_" + name, '"' + value + '"', "takes"}));
  }
  const auto refused = [](const ManagerOptions& options, const std::string& name) {
    return fails([&] { resolve_settings(options); }, ErrorCode::invalid_argument, {name});
  };
  EXPECT_TRUE(refused({.timeout = -1ms}, "timeout"));
  EXPECT_TRUE(refused({.timeout = std::chrono::milliseconds::max()}, "timeout"));
  EXPECT_TRUE(refused({.heap_size = ~std::size_t{0}}, "heap_size"));
  EXPECT_TRUE(refused({.backend = static_cast<Backend>(9)}, "backend"));
}

TEST(Settings, OptionsMayBeGivenAsText) {
  const ManagerOptions options = detail::parse_options({{"algorithm", "two_shot"},
                                                        {"heap_size", "1M"},
                                                        {"timeout", "2.5"},
                                                        {"max_blocks", "8"},
                                                        {"device", "3"},
                                                        {"tuning_table", "My Table"}});
  EXPECT_EQ(options.algorithm, Algorithm::two_shot);
  EXPECT_EQ(options.heap_size, 1U << 20);
  EXPECT_EQ(options.timeout, 2500ms);
  EXPECT_EQ(options.max_blocks, 8);
  EXPECT_EQ(resolve_settings(options).device.ordinal, 3);
  EXPECT_EQ(resolve_settings(options).tuning_table, "My Table");
  EXPECT_EQ(options.backend, std::nullopt);
  EXPECT_TRUE(fails([] { detail::parse_options({{"max_blocks", "many"}}); },
                    ErrorCode::invalid_argument, {"max_blocks is \"many\""}));
  EXPECT_TRUE(fails([] { detail::parse_options({{"colour", "red"}}); }, ErrorCode::invalid_argument,
                    {"colour is no option"}));
}

TEST(Settings, AMisspeltNameGetsAWarningWithTheNearest) {
  const ScopedVariable right("USERBUFFERS_LOG", "off");
  const std::size_t before = detail::misspelt_variables().size();
  const ScopedVariable wrong("USERBUFFERS_HEAPSIZE", "1G");
  const std::vector<std::string> warnings = detail::misspelt_variables();
  ASSERT_EQ(warnings.size(), before + 1);
  EXPECT_TRUE(contains(warnings.back(), {"USERBUFFERS_HEAPSIZE", "USERBUFFERS_HEAP_SIZE"}));
}

}  // namespace
}  // namespace ub::test
