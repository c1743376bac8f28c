#pragma once

// The calls in which each pair of ranks has data of its own.

#include <functional>

#include "support/trial.hpp"

namespace ub::test {

/// One end of a send and its receive. Its bytes follow from both ranks and the seed.
class Parcel {
 public:
  /// `from` and `to` are ranks of the communicator, and `sends` says which of them this one is.
  Parcel(const Rank& rank, UserBuffersManager& manager, int from, int to, bool sends,
         const Message& message, bool outside = false, std::size_t shift = 0);

  void load(std::uint64_t seed);
  [[nodiscard]] Send send() const { return {buffer_.data(), message_.count, message_.type, to_}; }
  [[nodiscard]] Recv recv() const { return {buffer_.data(), message_.count, message_.type, from_}; }
  /// As a call of its own.
  void enqueue(Communicator& comm) const;
  [[nodiscard]] Request open(Communicator& comm) const;

  [[nodiscard]] bool sends() const { return sends_; }
  [[nodiscard]] testing::AssertionResult verify() const;
  [[nodiscard]] testing::AssertionResult is_nan() const;

 private:
  const Rank* rank_;
  int from_;
  int to_;
  bool sends_;
  Message message_;
  Guarded buffer_;
};

void enqueue_batch(const Rank& rank, Communicator& comm, const std::vector<Parcel>& parcels);

/// One rank's side of an all-to-all.
class AllToAll {
 public:
  /// What a rank sends to another.
  using Counts = std::function<std::size_t(int from, int to)>;

  /// Without `counts`, all parts have the message's count.
  AllToAll(const Rank& rank, UserBuffersManager& manager, const Message& message,
           const Placing& placing = {}, const Counts& counts = {});

  void load(std::uint64_t seed);
  void enqueue(Communicator& comm) const;
  [[nodiscard]] testing::AssertionResult verify() const;
  [[nodiscard]] testing::AssertionResult run(Communicator& comm) const;
  [[nodiscard]] testing::AssertionResult output_is_nan() const;
  [[nodiscard]] const Guarded& output() const { return output_; }

 private:
  [[nodiscard]] Bytes parts(bool are_sent) const;

  const Rank* rank_;
  Message message_;
  bool is_even_;
  std::vector<std::size_t> send_counts_;
  std::vector<std::size_t> recv_counts_;
  Guarded input_;
  Guarded output_;
};

}  // namespace ub::test
