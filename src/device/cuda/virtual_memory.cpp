#include "device/cuda/virtual_memory.hpp"

#include <fcntl.h>

#include <list>
#include <map>
#include <utility>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/fork.hpp"
#include "base/quantities.hpp"
#include "device/cuda/reaper.hpp"

namespace ub::detail {
namespace {

using Scope = CudaContext::Scope;

CUmemLocation location_of(int ordinal) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = ordinal;
  return location;
}

CUmemAllocationProp properties_for(const CudaContext& context) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = location_of(context.ordinal());
  return properties;
}

/// The pages that hold a GPU's tables. They stay until the process ends.
struct TablePages {
  std::mutex mutex;
  std::list<VirtualMemory> pages;
  std::span<std::byte> rest;                             ///< Of the last page.
  std::map<std::size_t, std::vector<std::byte*>> spare;  ///< By size.
};

TablePages& table_pages_of(const CudaContext& context) {
  struct All {
    std::mutex mutex;
    std::map<int, TablePages> by_ordinal;
  };
  All& all = per_process<All>();
  const std::scoped_lock lock(all.mutex);
  return all.by_ordinal[context.ordinal()];
}

class Table final : public Memory {
 public:
  Table(TablePages& pages, std::byte* data, std::size_t bytes) : pages_(pages) {
    set_bytes(data, bytes);
  }
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() override {
    const std::scoped_lock lock(pages_.mutex);
    pages_.spare[size()].push_back(data());
  }

 private:
  TablePages& pages_;
};

}  // namespace

std::size_t page_bytes(CudaContext& context) {
  const Scope scope(context);
  const CUmemAllocationProp properties = properties_for(context);
  std::size_t page = 0;
  check_cuda(cuda_api().granularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
             "cuMemGetAllocationGranularity");
  return page;
}

std::shared_ptr<Backing> Backing::create(CudaContext& context, std::size_t bytes) {
  const Scope scope(context);
  const CUmemAllocationProp properties = properties_for(context);
  CUmemGenericAllocationHandle handle = 0;
  CUresult result = cuda_api().create(&handle, bytes, &properties, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    Reaper::instance().catch_up();
    result = cuda_api().create(&handle, bytes, &properties, 0);
  }
  check_cuda(result, fmt::format("committing {} on GPU {}", format_size(bytes), context.ordinal()));
  return std::make_shared<Backing>(context, handle, bytes);
}

std::shared_ptr<Backing> Backing::import(CudaContext& context, const FileDescriptor& descriptor,
                                         std::size_t bytes) {
  const Scope scope(context);
  CUmemGenericAllocationHandle handle = 0;
  check_cuda(
      cuda_api().import_handle(&handle, reinterpret_cast<void*>(std::intptr_t{descriptor.get()}),
                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
      "importing a peer's memory");
  return std::make_shared<Backing>(context, handle, bytes);
}

Backing::~Backing() {
  const Scope scope(context_);
  cuda_api().release(handle_);
}

FileDescriptor descriptor_of(CUmemGenericAllocationHandle handle) {
  int number = -1;
  check_cuda(cuda_api().export_handle(&number, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
             "exporting memory");
  ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return FileDescriptor(number);
}

VirtualMemory::VirtualMemory(CudaContext& context, std::size_t bytes)
    : context_(context), ordinals_{context.ordinal()} {
  const Scope scope(context_);
  CUdeviceptr address = 0;
  check_cuda(cuda_api().reserve_addresses(&address, bytes, 0, 0, 0), "reserving addresses");
  set_bytes(reinterpret_cast<void*>(address), bytes);
}

VirtualMemory::~VirtualMemory() {
  unmap();
  const Scope scope(context_);
  cuda_api().free_addresses(device_address(data()), size());
}

void VirtualMemory::map(std::shared_ptr<Backing> backing) {
  if (backing == backing_) return;
  unmap();
  const Scope scope(context_);
  const std::scoped_lock lock(mutex_);
  for (; mapped_bytes_ < size(); mapped_bytes_ += backing->size()) {
    check_cuda(cuda_api().map(device_address(data() + mapped_bytes_), backing->size(), 0,
                              backing->handle(), 0),
               "mapping " + format_size(size()));
  }
  for (const int ordinal : ordinals_) set_access(ordinal);
  backing_ = std::move(backing);  // Last, so that a second attempt does all of it again.
}

void VirtualMemory::unmap() {
  const Scope scope(context_);
  const std::scoped_lock lock(mutex_);
  if (mapped_bytes_ != 0) cuda_api().unmap(device_address(data()), std::exchange(mapped_bytes_, 0));
  backing_.reset();
}

void VirtualMemory::grant_access(const CudaContext& context) {
  const Scope scope(context);
  const std::scoped_lock lock(mutex_);
  if (ordinals_.contains(context.ordinal())) return;
  set_access(context.ordinal());
  ordinals_.insert(context.ordinal());
}

void VirtualMemory::set_access(int ordinal) const {
  const CUmemAccessDesc access{location_of(ordinal), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check_cuda(cuda_api().set_access(device_address(data()), size(), &access, 1),
             fmt::format("giving GPU {} access to the memory", ordinal));
}

MemoryPointer take_table(CudaContext& context, std::size_t bytes) {
  const std::size_t page = page_bytes(context);
  bytes = round_up(bytes, std::size_t{16} << 10);  // Few sizes, so that spare ones are used again.
  if (bytes > page / 2) return nullptr;
  TablePages& pages = table_pages_of(context);
  std::unique_lock lock(pages.mutex);
  std::vector<std::byte*>& spare = pages.spare[bytes];
  if (spare.empty() && pages.rest.size() < bytes) {
    lock.unlock();  // A thread that gives a table back must not wait for CUDA.
    std::list<VirtualMemory> fresh;
    fresh.emplace_back(context, page).map(Backing::create(context, page));
    lock.lock();
    pages.rest = {fresh.front().data(), page};
    pages.pages.splice(pages.pages.end(), fresh);
  }
  if (spare.empty()) {
    spare.push_back(pages.rest.data());
    pages.rest = pages.rest.subspan(bytes);
  }
  auto table = std::make_shared<Table>(pages, spare.back(), bytes);
  spare.pop_back();
  return table;
}

}  // namespace ub::detail
