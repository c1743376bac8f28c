#pragma once

// Which of this process's heaps an address belongs to. Thread-safe.

#include <memory>

#include "device/driver.hpp"

namespace ub::detail {

class Heap;

/// The same memory, listed as `heap`'s for as long as the result is held.
MemoryPointer listed(MemoryPointer memory, std::weak_ptr<Heap> heap);

/// Null if there is none.
std::shared_ptr<Heap> heap_holding(const void* pointer);

}  // namespace ub::detail
