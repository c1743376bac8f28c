#include <vector>

#include "case.hpp"
#include "parts.hpp"

namespace ub::bench {
namespace {

class PlainCase final : public Case {
 public:
  PlainCase(const Workload& work, Platform& platform)
      : work_(work),
        own_(work.part(work.rank)),
        traits_(traits_of(work.operation)),
        platform_(platform),
        pattern_(takes_op(work.operation) ? Pattern(work.type, work.op, work.rank, work.world_size)
                                          : Pattern::copy_of(work.type, work.rank)),
        // One more, so that an empty message still has an address.
        storage_(2 * work.bytes() + 1),
        input_(storage_.data(), work.bytes()),
        seen_(storage_.data() + work.bytes(), work.bytes()) {
    pattern_.fill(input_);
  }

  [[nodiscard]] Buffers in_place(const Implementation& implementation) const override {
    Buffers buffers = implementation.buffers;
    buffers.in_place = true;
    buffers.output = buffers.input;
    if (traits_.input == Holds::part) buffers.input += own_.offset;
    if (traits_.output == Holds::part && !implementation.scatters_to_front) {
      buffers.output += own_.offset;
    }
    return buffers;
  }

  void poison(const Implementation& implementation, const Buffers& buffers) override {
    platform_.poison(buffers.output, output_bytes(implementation));
  }

  void fill(const Implementation& implementation, const Buffers& buffers) override {
    platform_.upload(buffers.input, input_.first(input_bytes(implementation)));
  }

  std::uint64_t count_wrong(const Implementation& implementation, const Buffers& buffers) override {
    const std::span<std::byte> seen = seen_.first(output_bytes(implementation));
    platform_.download(seen, buffers.output);
    if (implementation.role == Implementation::Role::floor) {
      return pattern_.copied().count_wrong(seen, false);
    }
    if (seen.empty()) return 0;
    if (is_pairwise(work_.operation)) return count_wrong_from_peers(seen);
    if (traits_.input == Holds::whole_at_root)
      return Pattern::copy_of(work_.type, work_.root).count_wrong(seen, false, own_.offset);
    if (traits_.input == Holds::part) {
      std::uint64_t wrong = 0;
      for (int rank = 0; rank < work_.world_size; ++rank) {
        const Workload::Part part = work_.part(rank);
        wrong += count_unlike(rank, seen.subspan(part.offset, part.bytes));
      }
      return wrong;
    }
    return pattern_.count_wrong(seen, implementation.role == Implementation::Role::peer,
                                own_.offset);
  }

 private:
  [[nodiscard]] std::size_t size_of(Holds holds) const {
    if (holds == Holds::whole_at_root && work_.rank != work_.root) return 0;
    return holds == Holds::part ? own_.bytes : work_.bytes();
  }

  [[nodiscard]] std::size_t input_bytes(const Implementation& implementation) const {
    if (implementation.role == Implementation::Role::floor) return work_.copy_bytes();
    return size_of(traits_.input);
  }

  [[nodiscard]] std::size_t output_bytes(const Implementation& implementation) const {
    if (implementation.role == Implementation::Role::floor) return work_.copy_bytes();
    return size_of(traits_.output);
  }

  [[nodiscard]] std::uint64_t count_unlike(int rank, std::span<const std::byte> seen) const {
    return Pattern::copy_of(work_.type, rank).count_wrong(seen, false);
  }

  [[nodiscard]] std::uint64_t count_wrong_from_peers(std::span<const std::byte> seen) const {
    const Parts received = Parts::received(work_);
    std::uint64_t wrong = 0;
    for (int sender = 0; sender < work_.world_size; ++sender) {
      const Workload::Part here = received.in_bytes(sender);
      if (here.bytes == 0) continue;
      const Workload::Part there = Parts::sent(work_, sender).in_bytes(work_.rank);
      wrong += Pattern::copy_of(work_.type, sender)
                   .count_wrong(seen.subspan(here.offset, here.bytes), false, there.offset);
    }
    return wrong;
  }

  Workload work_;
  Workload::Part own_;
  const detail::Traits& traits_;
  Platform& platform_;
  Pattern pattern_;
  std::vector<std::byte> storage_;
  std::span<std::byte> input_;
  std::span<std::byte> seen_;
};

}  // namespace

std::unique_ptr<Case> plain_case(const Workload& work, Platform& platform) {
  return std::make_unique<PlainCase>(work, platform);
}

}  // namespace ub::bench
