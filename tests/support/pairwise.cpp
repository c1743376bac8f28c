#include "support/pairwise.hpp"

#include <numeric>

namespace ub::test {
namespace {

Bytes bytes_between(int from, int to, Message message) {
  message.seed = message.seed * 16 + to;
  return message.input(from);
}

std::vector<std::size_t> for_each_rank(const Rank& rank,
                                       const std::function<std::size_t(int)>& count) {
  std::vector<std::size_t> counts(rank.size());
  for (int peer = 0; peer < rank.size(); ++peer) counts[peer] = count(peer);
  return counts;
}

std::size_t bytes_of(const std::vector<std::size_t>& counts, DataType type) {
  return std::reduce(counts.begin(), counts.end()) * width_of(type);
}

}  // namespace

Parcel::Parcel(const Rank& rank, UserBuffersManager& manager, int from, int to, bool sends,
               const Message& message, bool outside, std::size_t shift)
    : rank_(&rank),
      from_(from),
      to_(to),
      sends_(sends),
      message_(message),
      buffer_(rank, manager, message.bytes(), outside, shift) {
  load(message.seed);
}

void Parcel::load(std::uint64_t seed) {
  message_.seed = seed;
  sends_ ? buffer_.load(bytes_between(from_, to_, message_)) : buffer_.clear();
}

void Parcel::enqueue(Communicator& comm) const {
  sends_ ? comm.send(buffer_.data(), message_.count, message_.type, to_, rank_->stream())
         : comm.recv(buffer_.data(), message_.count, message_.type, from_, rank_->stream());
}

Request Parcel::open(Communicator& comm) const {
  return sends_ ? comm.isend(send(), rank_->stream()) : comm.irecv(recv(), rank_->stream());
}

testing::AssertionResult Parcel::verify() const {
  return buffer_.holds(bytes_between(from_, to_, message_))
         << "; " << message_.count << " from " << from_ << " to " << to_ << ", seed "
         << message_.seed;
}

testing::AssertionResult Parcel::is_nan() const {
  return buffer_.holds(nans(message_.type, message_.bytes()));
}

void enqueue_batch(const Rank& rank, Communicator& comm, const std::vector<Parcel>& parcels) {
  std::vector<Send> sends;
  std::vector<Recv> recvs;
  for (const Parcel& parcel : parcels)
    parcel.sends() ? sends.push_back(parcel.send()) : recvs.push_back(parcel.recv());
  comm.send_recv(sends, recvs, rank.stream());
}

AllToAll::AllToAll(const Rank& rank, UserBuffersManager& manager, const Message& message,
                   const Placing& placing, const Counts& counts)
    : rank_(&rank),
      message_(message),
      is_even_(!counts),
      send_counts_(for_each_rank(
          rank, [&](int peer) { return counts ? counts(rank.index(), peer) : message.count; })),
      recv_counts_(for_each_rank(
          rank, [&](int peer) { return counts ? counts(peer, rank.index()) : message.count; })),
      input_(rank, manager, bytes_of(send_counts_, message.type), placing.input_outside,
             placing.input_shift),
      output_(rank, manager, bytes_of(recv_counts_, message.type), placing.output_outside,
              placing.output_shift) {
  load(message.seed);
}

Bytes AllToAll::parts(bool are_sent) const {
  Bytes all;
  for (int peer = 0; peer < rank_->size(); ++peer) {
    Message message = message_;
    message.count = (are_sent ? send_counts_ : recv_counts_)[peer];
    const Bytes part = are_sent ? bytes_between(rank_->index(), peer, message)
                                : bytes_between(peer, rank_->index(), message);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

void AllToAll::load(std::uint64_t seed) {
  message_.seed = seed;
  input_.load(parts(true));
  output_.clear();
}

void AllToAll::enqueue(Communicator& comm) const {
  if (is_even_)
    return comm.all_to_all(input_.data(), output_.data(), message_.count, message_.type,
                           rank_->stream());
  comm.all_to_all_v(input_.data(), send_counts_, output_.data(), recv_counts_, message_.type,
                    rank_->stream());
}

testing::AssertionResult AllToAll::verify() const {
  testing::AssertionResult result = output_.holds(parts(false));
  if (result) result = input_.holds(parts(true)) << " in the input";
  return result << "; all-to-all of " << message_.count << ", seed " << message_.seed;
}

testing::AssertionResult AllToAll::run(Communicator& comm) const {
  enqueue(comm);
  comm.synchronize(rank_->stream());
  return verify();
}

testing::AssertionResult AllToAll::output_is_nan() const {
  return output_.holds(nans(message_.type, output_.size()));
}

}  // namespace ub::test
