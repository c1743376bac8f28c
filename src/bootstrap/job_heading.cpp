#include "bootstrap/job_heading.hpp"

#include <map>
#include <set>

#include "base/fixed_text.hpp"
#include "base/format.hpp"

namespace ub::detail {

std::string job_heading(Group& group, const Equipment& own) {
  struct Record {
    FixedText<128> name;
    FixedText<64> uuid;
    int max_blocks;  // 0 if it is not set.
  };
  const auto records = group.gather("naming its hardware", [&] {
    return Record{decltype(Record::name)(own.gpu_name), decltype(Record::uuid)(own.gpu_uuid),
                  own.max_blocks.value_or(0)};
  });
  const std::string ranks = fmt::format("{} rank{}", group.size(), group.size() == 1 ? "" : "s");
  if (own.gpu_name.empty()) return ranks + " on the host";

  std::map<std::string, std::set<std::string>> uuids_by_name;
  std::set<int> budgets;
  for (const Record& record : records) {
    uuids_by_name[record.name.str()].insert(record.uuid.str());
    if (record.max_blocks != 0) budgets.insert(record.max_blocks);
  }
  std::string gpus;
  for (const auto& [name, uuids] : uuids_by_name) {
    gpus += fmt::format("{}{} x {}", gpus.empty() ? "" : " and ", uuids.size(), name);
  }
  std::erase(gpus, '#');  // It would start a comment.
  return fmt::format("{} on {}{}", ranks, gpus,
                     budgets.empty() ? "" : fmt::format(", max_blocks {}", *budgets.begin()));
}

}  // namespace ub::detail
