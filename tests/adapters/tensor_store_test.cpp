#include "adapters/conformance.hpp"

namespace ub::test {
namespace {

class Store : public OnEachBackend {
 protected:
  void SetUp() override {
    OnEachBackend::SetUp();
    if (!IsSkipped()) store.emplace(allocator.emplace(*manager, rank->stream()));
  }

  Bytes read(std::string_view name) {
    Bytes seen(store->size(name));
    store->copy_to_host(name, seen);
    return seen;
  }

  const Bytes contents = Message{25}.input(0);
  std::optional<HeapAllocator> allocator;
  std::optional<TensorStore> store;
};
INSTANTIATE_TEST_SUITE_P(, Store, each_backend(), testing::PrintToStringParamName());

TEST_P(Store, KeepsBuffersByNameAndListsAndClearsThem) {
  void* logits = store->allocate("logits", 100);
  EXPECT_EQ(store->allocate("", 0), nullptr);
  void* ids = store->allocate("input ids ü", 8);
  store->set_valid("input ids ü");
  EXPECT_EQ(store->get("logits"), logits);
  EXPECT_TRUE(manager->find(logits));
  const auto entries = store->list();
  ASSERT_EQ(entries.size(), 3U);
  EXPECT_EQ(std::tuple(entries[1].name, entries[1].data, entries[1].size, entries[1].is_valid),
            std::tuple("input ids ü", ids, 8, true));
  EXPECT_FALSE(entries[2].is_valid);

  store->clear();
  EXPECT_FALSE(store->contains("logits"));
  EXPECT_EQ(manager->usage().in_use, 0U);
  store->allocate("logits", 1);
  store.reset();
  EXPECT_EQ(manager->usage().in_use, 0U);
}

TEST_P(Store, CopiesAWholeOrAPrefixAndOnlyAWholeMakesItValid) {
  store->allocate("x", 100);
  store->copy_from_host("x", contents);
  EXPECT_TRUE(store->is_valid("x"));
  store->set_valid("x", false);
  store->copy_from_host("x", Bytes(10, std::byte{1}));
  EXPECT_FALSE(store->is_valid("x"));

  Bytes expected = contents;
  std::fill_n(expected.begin(), 10, std::byte{1});
  EXPECT_EQ(read("x"), expected);
  Bytes seen(100);
  store->copy_to_host("x", std::span(seen).first(20), TensorStore::Wait::no);
  allocator->synchronize(rank->stream());
  std::fill(expected.begin() + 20, expected.end(), std::byte{});
  EXPECT_EQ(seen, expected);
}

TEST_P(Store, ABufferMovesOnlyToGrowAndKeepsItsContents) {
  void* first = store->allocate("x", 100);
  store->copy_from_host("x", contents);
  EXPECT_EQ(store->allocate("x", 50), first);
  EXPECT_TRUE(store->is_valid("x"));
  EXPECT_EQ(store->size("x"), 50U);
  EXPECT_EQ(store->allocate("x", 100), first);
  EXPECT_FALSE(store->is_valid("x"));
  EXPECT_NE(store->allocate("x", 5000), first);
  EXPECT_TRUE(std::ranges::equal(std::span<const std::byte>(read("x")).first(100), contents));
  EXPECT_EQ(manager->usage().in_use, 5120U);
}

TEST_P(Store, AnErrorNamesTheTensorAndChangesNothing) {
  const void* data = store->allocate("x", 100);
  store->copy_from_host("x", contents);
  Bytes large(101, std::byte{9});
  const auto invalid = ErrorCode::invalid_argument;
  for (const std::function<void()>& call : std::vector<std::function<void()>>{
           [&] { (void)store->get("y"); }, [&] { (void)store->size("y"); },
           [&] { (void)store->is_valid("y"); }, [&] { store->set_valid("y"); },
           [&] { store->copy_from_host("y", contents); },
           [&] { store->copy_to_host("y", large); }}) {
    EXPECT_TRUE(fails(call, invalid, {"no tensor \"y\""}));
  }
  EXPECT_TRUE(fails([&] { store->copy_from_host("x", large); }, invalid, {"\"x\"", "101", "100"}));
  EXPECT_TRUE(fails([&] { store->copy_to_host("x", large); }, invalid, {"\"x\"", "101", "100"}));
  EXPECT_TRUE(
      fails([&] { store->allocate("x", heap_bytes); }, ErrorCode::out_of_memory, {"\"x\""}));
  EXPECT_TRUE(
      fails([&] { store->allocate("y", heap_bytes); }, ErrorCode::out_of_memory, {"\"y\""}));

  EXPECT_EQ(store->list().size(), 1U);
  EXPECT_EQ(store->get("x"), data);
  EXPECT_TRUE(store->is_valid("x"));
  EXPECT_EQ(read("x"), contents);
  EXPECT_EQ(large, Bytes(101, std::byte{9}));
}

TEST_P(Store, ACopyWaitsOnlyIfAsked) {
  if (!rank->on_gpu()) GTEST_SKIP() << "the host has no streams";
  store->allocate("x", 100);
  rank->delay(200ms);
  store->copy_from_host("x", contents, TensorStore::Wait::no);
  EXPECT_FALSE(gpu::is_idle(rank->stream()));
  store->copy_from_host("x", contents);
  EXPECT_TRUE(gpu::is_idle(rank->stream()));
}

}  // namespace
}  // namespace ub::test
