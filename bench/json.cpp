#include <nlohmann/json.hpp>

#include <array>

#include <userbuffers/version.hpp>

#include "base/names.hpp"
#include "results.hpp"

namespace ub::bench {
namespace {

using Json = nlohmann::ordered_json;

/// Rises if a member is removed or changes its meaning. New members may appear without that.
constexpr int format_version = 1;

constexpr std::array before_names{"nothing", "kernel", "gemm"};
constexpr std::array memory_names{"heap", "registered", "ordinary"};

Json describe(const Row& row, const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  return {{"time_us", timing->microseconds},
          {"p99_us", timing->tail ? Json(*timing->tail) : Json()},
          {"algbw_gb_s", Report::algorithm_bandwidth(row, *timing)},
          {"busbw_gb_s", Report::bus_bandwidth(row, *timing)},
          {"wrong", timing->wrong ? Json(*timing->wrong) : Json()}};
}

Json describe(const std::optional<Report::Summary>& summary) {
  if (!summary) return nullptr;
  return {{"geometric_mean", summary->geometric_mean}, {"least", summary->least}};
}

Json describe(const std::optional<double>& ratio) { return ratio ? Json(*ratio) : Json(); }

/// `find` takes a placement and a rival.
void add_speed_ups(Json& object, const Report& report, const auto& find) {
  const auto over = [&](const Rival& rival) -> Json {
    return {{"out_of_place", describe(find(&Result::out_of_place, rival))},
            {"in_place", describe(find(&Result::in_place, rival))}};
  };
  object["speed_up"] = over(any_peer);
  if (report.flags.is_norm()) object["speed_up_over_unfused"] = over(unfused);
  Json& by_rival = object["speed_up_over"] = Json::object();
  for (const Rival& rival : report.rivals()) by_rival[rival.key] = over(rival);
}

Json describe(const Report& report, const Row& row) {
  Json object{{"size", row.work.bytes()},
              {"count", row.work.count},
              {"type", row.work.type_name()},
              {"redop", row.work.op_name()},
              {"root", row.work.root}};
  if (takes_rows(row.work.operation)) object["rows"] = row.work.rows();
  for (std::size_t i = 0; i < row.results.size(); ++i) {
    object["results"][report.baselines.implementations[i].name] = {
        {"out_of_place", describe(row, row.results[i].out_of_place)},
        {"in_place", describe(row, row.results[i].in_place)}};
  }
  add_speed_ups(object, report, [&](Report::Placement placement, const Rival& rival) {
    return report.speed_up(row, placement, rival);
  });
  return object;
}

}  // namespace

void write_json(const Report& report, std::ostream& out) {
  const Flags& flags = report.flags;
  Json document{{"format_version", format_version},
                {"userbuffers", version()},
                {"collective", flags.collective()},
                {"ranks", report.world_size},
                {"backend", report.backend},
                {"job", report.job},
                {"path", report.path},
                {"nccl", report.baselines.nccl.empty() ? Json() : Json(report.baselines.nccl)},
                {"notes", report.baselines.notes},
                {"iterations", flags.iterations},
                {"warm_up", flags.warm_up},
                {"graph_replays", flags.replays},
                {"batches", flags.samples()},
                {"rotate", flags.rotation},
                {"kernel_between", flags.before != Before::nothing},
                {"before_call", before_names[static_cast<int>(flags.before)]},
                {"outside_heap", flags.memory != Memory::heap},
                {"memory", memory_names[static_cast<int>(flags.memory)]},
                {"start_up_ms", report.start_up_milliseconds},
                {"fixed_memory_bytes", report.fixed_memory},
                {"wrong", flags.check ? Json(report.wrong()) : Json()}};
  if (takes_rows(flags.operation)) document["hidden"] = flags.norm.hidden;
  if (is_moe(flags.operation)) {
    document["experts"] = flags.moe.experts;
    document["top_k"] = flags.moe.top_k;
  }
  if (flags.is_norm()) {
    document["quantize"] = detail::name_of(flags.norm.quantization);
    document["scale_layout"] = detail::name_of(flags.norm.scale_layout);
    document["sharded_residual"] = flags.norm.sharded_residual;
  }
  add_speed_ups(document, report, [&](Report::Placement placement, const Rival& rival) {
    return report.summarize(placement, rival);
  });
  Json& rows = document["rows"] = Json::array();
  for (const Row& row : report.rows) rows.push_back(describe(report, row));
  out << document.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace ub::bench
