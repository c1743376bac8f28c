// NCCL's functions that move data.

#include "adapters/nccl/group.hpp"
#include "adapters/nccl/nccl.hpp"
#include "adapters/nccl/sleep.hpp"

namespace ub::detail::stand_in {
namespace {

/// Few programs ask for asynchronous errors, so every call after one fails too.
void check_usable(Entry& entry) {
  entry.check_no_job();
  if (const auto failure = entry.lasting_failure()) throw Failure(*failure);
  // A group may also resume it, so there the end decides.
  if (entry.sleep() != Sleep::awake && !is_in_group()) fail_suspended();
}

/// A call that goes to NCCL at once.
Result pass(const EntryPointer& entry, Stream stream, const std::function<Result()>& call) {
  if (!is_in_group() && !(entry && entry->carrier())) return call();
  return in_group([&](Batch& batch) {
    batch.let_pass(entry, stream);
    return call();
  });
}

Result submit_or_throw(const Call& call) {
  const EntryPointer entry = find_entry(call.comm);
  if (entry) check_usable(*entry);
  const auto carrier = entry ? entry->carrier() : nullptr;
  Verdict verdict = entry ? entry->verdict() : Verdict::unknown_communicator;
  if (carrier) verdict = judge(call, *entry, *carrier);
  // NCCL reports an invalid argument in its own words, and a newer one may know the value.
  if (!carrier || verdict == Verdict::unknown_argument) {
    count(call.kind, verdict);
    return pass(entry, call.stream, [&] { return forward(call); });
  }
  check_buffers(call, *carrier);
  count(call.kind, verdict);
  if (call.count == 0 && call.config == nullptr) return Result::success;
  if (is_in_group() || verdict != Verdict::carried) {
    return in_group([&](Batch& batch) {
      batch.hold(entry, carrier, call, verdict);
      return Result::success;
    });
  }
  try {
    call.is_message() ? carry_messages({&call, 1}, *carrier) : carry(call, *carrier);
  } catch (const Error&) {
    check_usable(*entry);  // This logs a failure that has ended the communicator.
    throw;
  }
  return Result::success;
}

/// What `work` throws also fails the group, if this thread is in one.
template <class Work>
Result failing_the_group(Work work) {
  try {
    return work();
  } catch (...) {
    return in_group([](Batch& /*batch*/) -> Result { throw; });
  }
}

Result submit(const Call& call) {
  return failing_the_group([&] { return submit_or_throw(call); });
}

Result submit_one_sided(ncclComm* comm, Stream stream, const std::function<Result()>& call) {
  return failing_the_group([&] {
    const EntryPointer entry = find_entry(comm);
    if (entry) check_usable(*entry);
    count(Kind::one_sided, Verdict::one_sided);
    return pass(entry, stream, call);
  });
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): `own` is part of a declaration
#define UB_COLLECTIVE(name, kind, own, op, root)                                             \
  Result ub_nccl##name(const void* input, void* output, std::size_t count, int type,         \
                       UB_NCCL_ALL own ncclComm* comm, CUstream_st* stream) {                \
    return submit({Kind::kind, input, output, count, type, op, root, comm, stream});         \
  }                                                                                          \
  Result ub_nccl##name##Config(const void* input, void* output, std::size_t count, int type, \
                               UB_NCCL_ALL own ncclComm* comm, CUstream_st* stream,          \
                               const CallConfig* config) {                                   \
    return submit({Kind::kind, input, output, count, type, op, root, comm, stream, config}); \
  }
// NOLINTEND(bugprone-macro-parentheses)
UB_COLLECTIVE(AllReduce, all_reduce, (int op, ), op, 0)
UB_COLLECTIVE(ReduceScatter, reduce_scatter, (int op, ), op, 0)
UB_COLLECTIVE(Reduce, reduce, (int op, int root, ), op, root)
UB_COLLECTIVE(AllGather, all_gather, (), 0, 0)
UB_COLLECTIVE(AlltoAll, all_to_all, (), 0, 0)
UB_COLLECTIVE(Broadcast, broadcast, (int root, ), 0, root)
UB_COLLECTIVE(Gather, gather, (int root, ), 0, root)
UB_COLLECTIVE(Scatter, scatter, (int root, ), 0, root)
#undef UB_COLLECTIVE

Result ub_ncclBcast(void* data, std::size_t count, int type, int root, ncclComm* comm,
                    CUstream_st* stream) {
  return ub_ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ub_ncclSend(const void* data, std::size_t count, int type, int peer, ncclComm* comm,
                   CUstream_st* stream) {
  return submit({Kind::send, data, nullptr, count, type, 0, peer, comm, stream});
}

Result ub_ncclRecv(void* data, std::size_t count, int type, int peer, ncclComm* comm,
                   CUstream_st* stream) {
  return submit({Kind::recv, nullptr, data, count, type, 0, peer, comm, stream});
}

Result ub_ncclPutSignal(const void* data, std::size_t count, int type, int peer, void* window,
                        std::size_t offset, int signal, int context, unsigned flags, ncclComm* comm,
                        CUstream_st* stream) {
  return submit_one_sided(comm, stream, [&] {
    return nccl().PutSignal(data, count, type, peer, window, offset, signal, context, flags, comm,
                            stream);
  });
}

Result ub_ncclSignal(int peer, int signal, int context, unsigned flags, ncclComm* comm,
                     CUstream_st* stream) {
  return submit_one_sided(
      comm, stream, [&] { return nccl().Signal(peer, signal, context, flags, comm, stream); });
}

Result ub_ncclWaitSignal(int count, void* signals, ncclComm* comm, CUstream_st* stream) {
  return submit_one_sided(comm, stream,
                          [&] { return nccl().WaitSignal(count, signals, comm, stream); });
}

Result ub_ncclRedOpCreatePreMulSum(int* op, void* scalar, int type, int residence, ncclComm* comm) {
  return guarded([&] {
    const Result result = nccl().RedOpCreatePreMulSum(op, scalar, type, residence, comm);
    if (const EntryPointer entry = find_entry(comm); entry && !is_error(result)) entry->add_op(*op);
    return result;
  });
}

Result ub_ncclRedOpDestroy(int op, ncclComm* comm) {
  return guarded([&] {
    const EntryPointer entry = find_entry(comm);
    return entry && entry->remove_op(op) ? Result::success : nccl().RedOpDestroy(op, comm);
  });
}

}  // namespace ub::detail::stand_in
