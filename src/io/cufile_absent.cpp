// Stands in for the cufile/ folder in a build without cuFile.

#include "io/direct.hpp"

namespace ub::detail {

std::string describe_cufile() { return "this build has no cuFile"; }

std::unique_ptr<DirectFile> open_direct(const File& /*file*/, const IoSystem& /*system*/) {
  fail(ErrorCode::unsupported, "{}", describe_cufile());
}

}  // namespace ub::detail
