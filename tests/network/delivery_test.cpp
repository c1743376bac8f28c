// What arrives over UCX, in which order, and from whom.

#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "network/support.hpp"
#include "transport/ucx/worker.hpp"

namespace ub::test {
namespace {

using detail::ucx;
using detail::UcxContext;
using detail::UcxRequest;
using detail::UcxWorker;

/// Makes UCX behave as it may on InfiniBand. A large message takes one of two slow lanes, so later
/// messages overtake it. Its request and any flush end at once, since they end locally, and the
/// message is lost if its endpoint is closed first.
class SlowLanes {
 public:
  /// For the rest of the process.
  static void install() {
    static auto& lanes = *new SlowLanes;
    auto& api = const_cast<detail::UcxApi&>(ucx());
    api.create_endpoint = [](auto... arguments) { return lanes.create_endpoint(arguments...); };
    api.close_endpoint = [](auto... arguments) { return lanes.close_endpoint(arguments...); };
    api.send = [](auto... arguments) { return lanes.send(arguments...); };
    api.progress = [](ucp_worker_h worker) { return lanes.progress(worker); };
  }

 private:
  struct Message {
    ucp_ep_h endpoint;
    unsigned id;
    std::string header;
    std::string data;
    ucp_request_param_t parameters;
    std::chrono::steady_clock::time_point due;
  };

  ucs_status_t create_endpoint(ucp_worker_h worker, const ucp_ep_params_t* parameters,
                               ucp_ep_h* endpoint) {
    const ucs_status_t status = real_.create_endpoint(worker, parameters, endpoint);
    const std::scoped_lock lock(mutex_);
    workers_[*endpoint] = worker;
    return status;
  }

  ucs_status_ptr_t close_endpoint(ucp_ep_h endpoint, const ucp_request_param_t* parameters) {
    const std::scoped_lock lock(mutex_);
    held_.remove_if([&](const Message& message) { return message.endpoint == endpoint; });
    return real_.close_endpoint(endpoint, parameters);
  }

  ucs_status_ptr_t send(ucp_ep_h endpoint, unsigned id, const void* header, std::size_t header_size,
                        const void* data, std::size_t size, const ucp_request_param_t* parameters) {
    if (size < 4096) return real_.send(endpoint, id, header, header_size, data, size, parameters);
    const std::scoped_lock lock(mutex_);
    const auto delay = ++counts_[endpoint] % 2 == 1 ? 100ms : 20ms;
    held_.push_back({endpoint, id, std::string(static_cast<const char*>(header), header_size),
                     std::string(static_cast<const char*>(data), size), *parameters,
                     std::chrono::steady_clock::now() + delay});
    return nullptr;
  }

  unsigned progress(ucp_worker_h worker) {
    const std::scoped_lock lock(mutex_);
    const auto due = std::ranges::find_if(held_, [&](const Message& message) {
      return workers_[message.endpoint] == worker && message.due < std::chrono::steady_clock::now();
    });
    if (due != held_.end()) {
      sent_.splice(sent_.end(), held_, due);
      const UcxRequest left_to_ucx(real_.send(due->endpoint, due->id, due->header.data(),
                                              due->header.size(), due->data.data(),
                                              due->data.size(), &due->parameters));
    }
    return real_.progress(worker);
  }

  const detail::UcxApi real_ = ucx();
  std::mutex mutex_;
  std::map<ucp_ep_h, ucp_worker_h> workers_;
  std::map<ucp_ep_h, int> counts_;
  std::list<Message> held_;
  std::list<Message> sent_;
};

void run_over_slow_lanes(const Scenario& scenario) {
  in_own_process([&] {
    SlowLanes::install();
    for (const char* transport : {"tcp", "sm"}) {
      const ScopedVariable chosen("UCX_TLS", transport);
      run_world(two_nodes, scenario);
    }
  });
}

TEST(UcxDelivery, ASumIsRightWhenMessagesOvertakeEachOther) { run_over_slow_lanes(reduce_once); }

TEST(UcxDelivery, ARanksLeavingDoesNotOvertakeItsLastMessage) {
  run_over_slow_lanes([](const Rank& rank) {
    auto manager = rank.manager();
    Communicator comm(manager);
    std::vector<int> values(10'000, rank.index() == 0 ? 7 : 0);
    comm.broadcast(values.data(), values.data(), values.size(), DataType::i32, 0);
    EXPECT_EQ(std::ranges::count(values, 7), std::ssize(values));
  });
}

detail::Nodes three_nodes(int rank) { return {std::array{0, 1, 2}, rank}; }

/// A worker that listens, and one that sends to it over TCP on loopback.
struct Connection {
  Connection(const UcxContext& from, const UcxContext& to)
      : sender(from, three_nodes(2)), receiver(to, three_nodes(0)) {
    receiver.listen([this](std::span<const std::byte> bytes) { received.push_back(bytes[0]); });
    sender.connect(0, receiver.address());
  }

  /// Whether `request` has ended and then a message that is sent after it has arrived.
  bool completes(const UcxRequest& request) {
    const auto progress_until = [this](const auto& condition) {
      return eventually([&] {
        sender.progress();
        receiver.progress();
        return condition();
      });
    };
    if (!progress_until([&] { return request.has_ended(); })) return false;
    const UcxRequest last = sender.send(0, {&marker, 1});
    return progress_until([&] { return std::ranges::count(received, marker) != 0; });
  }

  static constexpr std::byte marker{1};
  Bytes received;
  UcxWorker sender;
  UcxWorker receiver;
};

TEST(UcxDelivery, AMessageWithoutTheWorkersSecretIsDropped) {
  const ScopedVariable transport("UCX_TLS", "tcp");
  const UcxContext context = detail::make_ucx_context();
  Connection connection(context, context);
  std::string guessed = connection.receiver.address();
  guessed[9] ^= 1;
  connection.sender.connect(1, guessed);
  const std::byte forged{2};
  const ucp_request_param_t plain{};
  const UcxRequest with_none(
      ucx().send(connection.sender.endpoint(1), 0, nullptr, 0, &forged, 1, &plain));
  const UcxRequest with_a_wrong_one = connection.sender.send(1, {&forged, 1});
  ASSERT_TRUE(connection.completes(connection.sender.flush(1)));
  EXPECT_EQ(with_none.status(), UCS_OK);
  EXPECT_EQ(with_a_wrong_one.status(), UCS_OK);
  EXPECT_EQ(connection.received, Bytes{Connection::marker});
}

// A stalled rank may wake and connect after its peer has given up. If the peer answered from a new
// endpoint, UCX would abort the late rank's process for seeing two of them.
TEST(UcxDelivery, AWorkerThatHasDisconnectedIgnoresALateConnection) {
  const ScopedVariable transport("UCX_TLS", "sm");
  const UcxContext context = detail::make_ucx_context();
  UcxWorker early(context, three_nodes(0));
  UcxWorker late(context, three_nodes(1));
  early.listen([](auto) {});
  late.listen([](auto) {});
  const Bytes message(32768);  // In several fragments, so the endpoints introduce themselves.
  early.connect(1, late.address());
  const UcxRequest first = early.send(1, message);
  early.progress();
  early.disconnect();

  late.connect(0, early.address());
  const UcxRequest second = late.send(0, message);
  for (int round = 0; round < 100; ++round) {
    EXPECT_FALSE(early.progress());
    late.progress();
  }
  late.disconnect();
}

UcxContext context_with_puts() {
  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES;
  parameters.features = UCP_FEATURE_RMA | UCP_FEATURE_AM;
  ucp_context_h context = nullptr;
  detail::check_ucx(ucx().init(UCP_API_MAJOR, UCP_API_MINOR, &parameters, nullptr, &context),
                    "making a context");
  return {context, ucx().cleanup};
}

/// Whether another context's put, with a key of its own making, changes a word.
bool takes_a_put(const UcxContext& target) {
  const detail::DynamicLibrary& library = detail::ucx_library();
  const UcxContext context = context_with_puts();
  Connection connection(context, target);
  std::uint64_t word = 0;
  const std::uint64_t value = 1;

  ucp_mem_map_params_t mapping{};
  mapping.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  mapping.address = &word;
  mapping.length = sizeof word;
  ucp_mem_h memory = nullptr;
  void* packed = nullptr;
  std::size_t size = 0;
  ucp_rkey_h key = nullptr;
  ucp_ep_h endpoint = connection.sender.endpoint(0);
  EXPECT_EQ(ucx().map(context.get(), &mapping, &memory), UCS_OK);
  EXPECT_EQ(UB_REQUIRE(library, ucp_rkey_pack)(context.get(), memory, &packed, &size), UCS_OK);
  EXPECT_EQ(UB_REQUIRE(library, ucp_ep_rkey_unpack)(endpoint, packed, &key), UCS_OK);

  const ucp_request_param_t plain{};
  EXPECT_TRUE(connection.completes(UcxRequest(UB_REQUIRE(library, ucp_put_nbx)(
      endpoint, &value, sizeof value, reinterpret_cast<std::uintptr_t>(&word), key, &plain))));
  UB_REQUIRE(library, ucp_rkey_destroy)(key);
  UB_REQUIRE(library, ucp_rkey_buffer_release)(packed);
  ucx().unmap(context.get(), memory);
  return word == value;
}

TEST(UcxDelivery, APutFromAnotherProgramWritesNothing) {
  in_own_process([] {
    const ScopedVariable transport("UCX_TLS", "tcp");
    const ScopedVariable quiet("UCX_LOG_LEVEL", "error");  // It warns of the put that it drops.
    EXPECT_TRUE(takes_a_put(context_with_puts()));
    EXPECT_FALSE(takes_a_put(detail::make_ucx_context()));
  });
}

}  // namespace
}  // namespace ub::test
