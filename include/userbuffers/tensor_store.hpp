#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <userbuffers/allocator.hpp>
#include <userbuffers/export.hpp>

namespace ub {

/// Device buffers by name, as an inference delegate keeps them. All calls are local, thread-safe,
/// and ordered on the allocator's stream. An unknown name or an oversized copy is an error that
/// names the tensor and changes nothing.
class USERBUFFERS_API TensorStore {
 public:
  struct Entry {
    std::string name;
    void* data = nullptr;
    std::size_t size = 0;  ///< The bytes that were last asked for.
    bool is_valid = false;
  };

  /// With `no`, the host memory has to stay as it is until the stream has got there.
  enum class Wait { no = 0, yes = 1 };

  /// The allocator outlives the store.
  explicit TensorStore(Allocator& allocator) : allocator_(allocator) {}
  TensorStore(const TensorStore&) = delete;
  TensorStore& operator=(const TensorStore&) = delete;
  ~TensorStore();

  /// Makes or resizes a buffer. It moves only to grow past the largest size that it has had. The
  /// contents stay, but a buffer that is new or has grown is not valid.
  void* allocate(std::string_view name, std::size_t bytes);

  [[nodiscard]] bool contains(std::string_view name) const;
  [[nodiscard]] void* get(std::string_view name) const;
  [[nodiscard]] std::size_t size(std::string_view name) const;
  /// In the order of their names.
  [[nodiscard]] std::vector<Entry> list() const;

  /// The whole buffer, or a prefix where the span is shorter. Filling the whole makes it valid.
  void copy_from_host(std::string_view name, std::span<const std::byte> from,
                      Wait wait = Wait::yes);
  void copy_to_host(std::string_view name, std::span<std::byte> to, Wait wait = Wait::yes) const;

  void set_valid(std::string_view name, bool is_valid = true);
  [[nodiscard]] bool is_valid(std::string_view name) const;

  /// Frees every buffer.
  void clear();

 private:
  struct Buffer {
    void* data = nullptr;
    std::size_t size = 0;
    std::size_t capacity = 0;
    bool is_valid = false;
  };

  Allocator& allocator_;
  mutable std::mutex mutex_;
  std::map<std::string, Buffer, std::less<>> buffers_;
};

}  // namespace ub
