#include <nlohmann/json.hpp>

#include <userbuffers/version.hpp>

#include "base/names.hpp"
#include "report.hpp"

namespace ub::bench {
namespace {

using Json = nlohmann::ordered_json;

/// Rises if a member is removed or changes its meaning. New members may appear without that.
constexpr int format_version = 1;

Json describe(const Report& report, const Row& row, const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  return {{"time_us", timing->microseconds},
          {"algbw_gb_s", Report::algorithm_bandwidth(row, *timing)},
          {"busbw_gb_s", report.bus_bandwidth(row, *timing)},
          {"wrong", timing->wrong ? Json(*timing->wrong) : Json()}};
}

Json describe(const std::optional<Report::Summary>& summary) {
  if (!summary) return nullptr;
  return {{"geometric_mean", summary->geometric_mean}, {"least", summary->least}};
}

}  // namespace

void write_json(const Report& report, std::ostream& out) {
  Json rows = Json::array();
  for (const Row& row : report.rows) {
    Json results;
    for (std::size_t i = 0; i < row.results.size(); ++i) {
      results[report.field.contenders[i].name] = {
          {"out_of_place", describe(report, row, row.results[i].out_of_place)},
          {"in_place", describe(report, row, row.results[i].in_place)}};
    }
    rows.push_back({{"size", row.work.bytes()},
                    {"count", row.work.count},
                    {"type", type_names()[static_cast<int>(row.work.type)]},
                    {"redop", detail::name_of(row.work.op)},
                    {"results", results}});
  }
  const Flags& flags = report.flags;
  const Json document{{"format_version", format_version},
                      {"userbuffers", version()},
                      {"collective", flags.collective},
                      {"ranks", report.world_size},
                      {"backend", report.backend},
                      {"path", report.path},
                      {"nccl", report.field.nccl.empty() ? Json() : Json(report.field.nccl)},
                      {"notes", report.field.notes},
                      {"iterations", flags.iterations},
                      {"warm_up", flags.warm_up},
                      {"graph_replays", flags.replays},
                      {"outside_heap", flags.outside_heap},
                      {"wrong", flags.check ? Json(report.wrong()) : Json()},
                      {"speed_up",
                       {{"out_of_place", describe(report.summarize(&Result::out_of_place))},
                        {"in_place", describe(report.summarize(&Result::in_place))}}},
                      {"rows", rows}};
  out << document.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace ub::bench
