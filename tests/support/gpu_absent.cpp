// A build without CUDA sees no GPU, so its GPU cases are skipped before they get here.

#include <stdexcept>

#include "support/gpu.hpp"

namespace ub::test::gpu {
namespace {

[[noreturn]] void absent() { throw std::logic_error("this build has no CUDA"); }

}  // namespace

// NOLINTBEGIN(readability-named-parameter)
int count() { return 0; }
void select(int) { absent(); }
int selected() { absent(); }
bool has_green_contexts() { absent(); }
Context make_green_context(unsigned) { absent(); }
void make_current(Context) { absent(); }
Context current_context() { absent(); }
Stream make_stream() { absent(); }
void* allocate(std::size_t) { absent(); }
void free(void*) { absent(); }
std::size_t used_bytes() { absent(); }
void synchronize(Stream) { absent(); }
bool is_idle(Stream) { absent(); }
void copy(void*, const void*, std::size_t, Stream) { absent(); }
void fill(void*, int, std::size_t, Stream) { absent(); }
void follow(Stream, Stream) { absent(); }
void spin(Stream, std::chrono::milliseconds, int) { absent(); }
void copy_with_dependent_launch(void*, const void*, std::size_t, Stream) { absent(); }
void pass_round_the_ring(const ub::Peers&, int, int, int, Stream) { absent(); }
void* allocate_async(std::size_t, Stream) { absent(); }
void free_async(void*, Stream) { absent(); }
Graph capture(Stream, const std::function<void()>&) { absent(); }
// NOLINTEND(readability-named-parameter)

}  // namespace ub::test::gpu
