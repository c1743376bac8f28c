#include <userbuffers/tensor_store.hpp>

#include "base/fail.hpp"

namespace ub {

using detail::fail;

namespace {

auto& named(auto& buffers, std::string_view name) {
  const auto found = buffers.find(name);
  if (found == buffers.end()) {
    fail(ErrorCode::invalid_argument, "the store has no tensor \"{}\"", name);
  }
  return found->second;
}

/// Runs `work`, and adds the tensor's name to its error.
void for_tensor(std::string_view name, const auto& work) {
  try {
    work();
  } catch (const Error& error) {
    fail(error.code(), "tensor \"{}\": {}", name, error.what());
  }
}

void check_fits(std::size_t bytes, std::size_t size) {
  if (bytes > size)
    fail(ErrorCode::invalid_argument, "a copy of {} bytes, and it has {}", bytes, size);
}

}  // namespace

TensorStore::~TensorStore() {
  try {
    clear();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the allocator frees what is left.
  }
}

void* TensorStore::allocate(std::string_view name, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.find(name);
  Buffer buffer = found == buffers_.end() ? Buffer() : found->second;
  if (bytes > buffer.capacity) {
    for_tensor(name, [&] {
      void* larger = allocator_.malloc(bytes);
      try {
        allocator_.copy(larger, buffer.data, buffer.size, allocator_.stream());
        allocator_.free(&buffer.data);
      } catch (...) {
        allocator_.free(&larger);
        throw;
      }
      buffer.data = larger;
      buffer.capacity = bytes;
    });
  }
  buffer.is_valid &= bytes <= buffer.size;
  buffer.size = bytes;
  buffers_.insert_or_assign(std::string(name), buffer);
  return buffer.data;
}

bool TensorStore::contains(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  return buffers_.contains(name);
}

void* TensorStore::get(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  return named(buffers_, name).data;
}

std::size_t TensorStore::size(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  return named(buffers_, name).size;
}

std::vector<TensorStore::Entry> TensorStore::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> entries;
  entries.reserve(buffers_.size());
  for (const auto& [name, buffer] : buffers_) {
    entries.push_back({name, buffer.data, buffer.size, buffer.is_valid});
  }
  return entries;
}

// Waiting happens without the lock. A wait that cannot be had is refused before the copy is queued.

void TensorStore::copy_from_host(std::string_view name, std::span<const std::byte> from,
                                 Wait wait) {
  const Stream stream = allocator_.stream();
  if (wait == Wait::yes) for_tensor(name, [&] { allocator_.synchronize(stream); });
  std::unique_lock lock(mutex_);
  Buffer& buffer = named(buffers_, name);
  for_tensor(name, [&] {
    check_fits(from.size(), buffer.size);
    allocator_.copy(buffer.data, from.data(), from.size(), stream);
    buffer.is_valid |= from.size() == buffer.size;
    lock.unlock();
    if (wait == Wait::yes) allocator_.synchronize(stream);
  });
}

void TensorStore::copy_to_host(std::string_view name, std::span<std::byte> to, Wait wait) const {
  const Stream stream = allocator_.stream();
  if (wait == Wait::yes) for_tensor(name, [&] { allocator_.synchronize(stream); });
  std::unique_lock lock(mutex_);
  const Buffer& buffer = named(buffers_, name);
  for_tensor(name, [&] {
    check_fits(to.size(), buffer.size);
    allocator_.copy(to.data(), buffer.data, to.size(), stream);
    lock.unlock();
    if (wait == Wait::yes) allocator_.synchronize(stream);
  });
}

void TensorStore::set_valid(std::string_view name, bool is_valid) {
  const std::scoped_lock lock(mutex_);
  named(buffers_, name).is_valid = is_valid;
}

bool TensorStore::is_valid(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  return named(buffers_, name).is_valid;
}

void TensorStore::clear() {
  const std::scoped_lock lock(mutex_);
  for (auto entry = buffers_.begin(); entry != buffers_.end(); entry = buffers_.erase(entry)) {
    allocator_.free(&entry->second.data);
  }
}

}  // namespace ub
