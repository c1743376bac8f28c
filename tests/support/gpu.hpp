#pragma once

// What the tests do with CUDA themselves. A build without it has none of this but `count`.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include <userbuffers/peers.hpp>
#include <userbuffers/types.hpp>

namespace ub::test::gpu {

int count();
void select(int device);
int selected();

/// A green context gives a thread only some of its GPU's multiprocessors. It is never destroyed.
enum class Context : std::uintptr_t {};
bool has_green_contexts();
Context make_green_context(unsigned multiprocessors);
/// Until the thread next selects a device.
void make_current(Context context);
Context current_context();

/// Few tests free these: that waits for the device, on which a peer may be waiting.
Stream make_stream();
void* allocate(std::size_t bytes);
void free(void* data);
/// Of the whole GPU, by all processes.
std::size_t used_bytes();

void synchronize(Stream stream);
bool is_idle(Stream stream);
/// These only enqueue.
void copy(void* to, const void* from, std::size_t bytes, Stream stream);
void fill(void* data, int value, std::size_t bytes, Stream stream);
void follow(Stream stream, Stream leader);
/// Keeps `blocks` small thread blocks busy.
void spin(Stream stream, std::chrono::milliseconds time, int blocks = 1);
/// A copy by a kernel that starts early by dependent launch, and lets the next one do so at once.
void copy_with_dependent_launch(void* to, const void* from, std::size_t bytes, Stream stream);
/// The kernel of support/ring.hpp.
void pass_round_the_ring(const ub::Peers& peers, int rounds, int blocks, int threads,
                         Stream stream);
void* allocate_async(std::size_t bytes, Stream stream);
void free_async(void* data, Stream stream);

/// Launches an executable graph, and owns it.
using Graph = std::function<void(Stream)>;
Graph capture(Stream stream, const std::function<void()>& work);

}  // namespace ub::test::gpu
