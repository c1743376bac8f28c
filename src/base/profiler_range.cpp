#include "base/profiler_range.hpp"

#include "config.hpp"

#if UB_WITH_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace ub::detail {

#if UB_WITH_NVTX

namespace {

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("userbuffers");
  return handle;
}

}  // namespace

ProfilerRange::ProfilerRange(const char* name) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &attributes);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangePop(domain()); }

#else

ProfilerRange::ProfilerRange(const char* /*name*/) noexcept {}
ProfilerRange::~ProfilerRange() = default;

#endif

}  // namespace ub::detail
