// The mock NCCL's functions that move data. They take only f32, and only add.

#include <cstring>
#include <numeric>

#include "mock/core.hpp"

namespace ub::test {
namespace {

using mock::note_call;
using Parts = std::vector<std::string>;

std::string bytes_at(const void* data, std::size_t count) {
  return count == 0 ? "" : std::string(static_cast<const char*>(data), count * sizeof(float));
}

void store(void* to, const std::string& bytes) { bytes.copy(static_cast<char*>(to), bytes.size()); }

std::string part_of(const std::string& whole, const ncclComm* comm) {
  const std::size_t bytes = whole.size() / comm->size;
  return whole.substr(comm->rank * bytes, bytes);
}

std::string joined(const Parts& parts) {
  return std::accumulate(parts.begin(), parts.end(), std::string());
}

std::string added(const Parts& parts) {
  std::vector<float> total(parts[0].size() / sizeof(float));
  for (const std::string& part : parts) {
    std::vector<float> values(total.size());
    store(values.data(), part);
    for (std::size_t index = 0; index < total.size(); ++index) total[index] += values[index];
  }
  return bytes_at(total.data(), total.size());
}

struct Arguments {
  const void* input;
  std::size_t count;  ///< Of this rank's input.
  void* output;
  int type;
  ncclComm* comm;
  int root = 0;
  int op = sum;
};

/// Gives `finish` every rank's input, and stores what that gives.
Result collective(const char* name, const Arguments& call,
                  const std::function<std::string(const Parts&)>& finish) {
  note_call(name);
  ncclComm* comm = call.comm;
  const char* complaint = mock::complaint_about(comm);
  if (complaint != nullptr) return mock::reject(Result::invalid_argument, complaint);
  if (call.op != sum && !comm->scalars.contains(call.op)) complaint = "mock: unknown op";
  if (call.root < 0 || call.root >= comm->size) complaint = "mock: invalid root";
  if (call.type != f32) complaint = "mock: invalid type";
  if (complaint != nullptr) return mock::reject(Result::invalid_argument, complaint);
  return mock::enqueue(comm, [=, scalar = call.op == sum ? 1 : comm->scalars[call.op]] {
    std::vector<float> values(call.count);
    store(values.data(), bytes_at(call.input, call.count));
    for (float& value : values) value *= scalar;
    store(call.output, finish(comm->all_gather(bytes_at(values.data(), values.size()))));
  });
}

std::string channel(int from, int to) { return std::to_string(from) + "to" + std::to_string(to); }

}  // namespace

#define BUFFERS const void *input, void *output, std::size_t count, int type
#define PLACE ncclComm *comm, CUstream_st * /*stream*/

MOCK(Result, AllReduce, BUFFERS, int op, PLACE) {
  return collective("AllReduce", {input, count, output, type, comm, 0, op}, added);
}

MOCK(Result, AllReduceConfig, BUFFERS, int op, PLACE, const CallConfig* config) {
  if (std::strcmp(config->algorithms, "ring") != 0)
    return mock::reject(Result::invalid_argument, "mock: unknown algorithm");
  return collective("AllReduceConfig", {input, count, output, type, comm, 0, op}, added);
}

MOCK(Result, ReduceScatter, BUFFERS, int op, PLACE) {
  return collective("ReduceScatter", {input, count * comm->size, output, type, comm, 0, op},
                    [=](const Parts& all) { return part_of(added(all), comm); });
}

MOCK(Result, Reduce, BUFFERS, int op, int root, PLACE) {
  return collective("Reduce", {input, count, output, type, comm, root, op},
                    [=](const Parts& all) { return comm->rank == root ? added(all) : ""; });
}

MOCK(Result, AllGather, BUFFERS, PLACE) {
  return collective("AllGather", {input, count, output, type, comm}, joined);
}

MOCK(Result, AlltoAll, BUFFERS, PLACE) {
  return collective("AlltoAll", {input, count * comm->size, output, type, comm}, [=](Parts all) {
    for (std::string& whole : all) whole = part_of(whole, comm);
    return joined(all);
  });
}

MOCK(Result, Broadcast, BUFFERS, int root, PLACE) {
  const std::size_t given = comm->rank == root ? count : 0;
  return collective("Broadcast", {input, given, output, type, comm, root}, joined);
}

MOCK(Result, Bcast, void* data, std::size_t count, int type, int root, PLACE) {
  return ncclBroadcast(data, data, count, type, root, comm, nullptr);
}

MOCK(Result, Gather, BUFFERS, int root, PLACE) {
  return collective("Gather", {input, count, output, type, comm, root},
                    [=](const Parts& all) { return comm->rank == root ? joined(all) : ""; });
}

MOCK(Result, Scatter, BUFFERS, int root, PLACE) {
  const std::size_t given = comm->rank == root ? count * comm->size : 0;
  return collective("Scatter", {input, given, output, type, comm, root},
                    [=](const Parts& all) { return part_of(joined(all), comm); });
}

MOCK(Result, Send, const void* data, std::size_t count, int /*type*/, int peer, PLACE) {
  note_call("Send");
  return mock::enqueue(
      comm, [=] { comm->put(channel(comm->rank, peer), bytes_at(data, count)); }, mock::Turn::send);
}

MOCK(Result, Recv, void* data, std::size_t /*count*/, int /*type*/, int peer, PLACE) {
  note_call("Recv");
  return mock::enqueue(comm, [=] { store(data, comm->take(channel(peer, comm->rank))); });
}

MOCK(Result, Signal, int /*peer*/, int /*signal*/, int /*context*/, unsigned /*flags*/, PLACE) {
  return mock::enqueue(comm, [] { note_call("Signal"); });
}

MOCK(Result, OfALaterRelease, bool* done, ncclComm* comm) {
  return mock::enqueue(comm, [=] { *done = true; });
}

// As in NCCL, the number of an op that has been destroyed comes again.
MOCK(Result, RedOpCreatePreMulSum, int* op, void* scalar, int /*type*/, int /*residence*/,
     ncclComm* comm) {
  for (*op = op_count; comm->scalars.contains(*op);) ++*op;
  comm->scalars[*op] = *static_cast<float*>(scalar);
  return Result::success;
}

MOCK(Result, RedOpDestroy, int op, ncclComm* comm) {
  note_call("RedOpDestroy");
  return comm->scalars.erase(op) != 0 ? Result::success
                                      : mock::reject(Result::invalid_argument, "mock: unknown op");
}

}  // namespace ub::test
