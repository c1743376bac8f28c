#include <memory>

#include <userbuffers/peers.hpp>

#include "adapters/c/boundary.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

void write_descriptor(ub_descriptor* to, const Descriptor& from) {
  write_struct(to, {0, from.address, from.offset, from.size, from.segment}, "descriptor");
}

}  // namespace

ub_status ub_allocate(ub_manager* manager, size_t bytes, ub_stream stream,
                      const ub_allocate_options* options, ub_region** region) {
  return guarded([&] {
    ub_region*& result = required(region, "region");
    const ub_allocate_options given = read_struct(options, "the allocation's options");
    result = wrap(unwrap(manager).allocate(
        bytes, stream, {given.alignment, static_cast<WhenFull>(given.when_full)}));
  });
}

void* ub_region_data(const ub_region* region) {
  return region != nullptr ? object_of(region)->data() : nullptr;
}

ub_status ub_region_get_descriptor(const ub_region* region, ub_descriptor* descriptor) {
  return guarded([&] { write_descriptor(descriptor, unwrap(region).descriptor()); });
}

void ub_region_destroy(ub_region* region) { delete object_of(region); }

void ub_region_destroy_on_stream(ub_region* region, ub_stream stream) {
  if (region != nullptr) std::unique_ptr<Region>(object_of(region))->reset(stream);
}

void* ub_region_release(ub_region* region) {
  return region != nullptr ? std::unique_ptr<Region>(object_of(region))->release() : nullptr;
}

ub_status ub_free(ub_manager* manager, void* address) {
  return guarded([&] { unwrap(manager).free(address); });
}

ub_status ub_free_on_stream(ub_manager* manager, void* address, ub_stream stream) {
  return guarded([&] { unwrap(manager).free(address, stream); });
}

ub_status ub_mark_used(ub_manager* manager, const void* pointer, ub_stream stream) {
  return guarded([&] { unwrap(manager).mark_used(pointer, stream); });
}

ub_status ub_find(const ub_manager* manager, const void* pointer, ub_descriptor* descriptor) {
  return guarded(
      [&] { write_descriptor(descriptor, unwrap(manager).find(pointer).value_or(Descriptor())); });
}

ub_status ub_graph_pool_create(const ub_manager* manager, ub_graph_pool** pool) {
  return guarded([&] {
    ub_graph_pool*& result = required(pool, "pool");
    result = wrap(GraphPool(unwrap(manager)));
  });
}

ub_status ub_graph_pool_join(ub_graph_pool* pool, ub_stream stream) {
  return guarded([&] { unwrap(pool).join(stream); });
}

void ub_graph_pool_destroy(ub_graph_pool* pool) { delete object_of(pool); }

ub_status ub_share(ub_manager* manager, const void* pointer, ub_shared_region** shared) {
  return guarded([&] {
    ub_shared_region*& result = required(shared, "shared");
    result = wrap(unwrap(manager).share(pointer));
  });
}

ub_status ub_share_all(ub_manager* const* managers, int world_size, const void* const* pointers,
                       ub_shared_region** shared) {
  return guarded([&] {
    ManagerViews views(managers, world_size);
    required(shared, "shared");
    const std::span given(&required(pointers, "pointers"), views.all().size());
    for (int rank = 0;
         const SharedRegion& one : UserBuffersManager::share_all(views.all(), given)) {
      shared[rank++] = wrap(one);
    }
  });
}

ub_status ub_unshare(ub_manager* manager, ub_shared_region* shared, ub_stream stream) {
  return guarded([&] { unwrap(manager).unshare(unwrap(shared), stream); });
}

ub_status ub_unshare_all(ub_manager* const* managers, int world_size,
                         ub_shared_region* const* shared, const ub_stream* streams) {
  return guarded([&] {
    ManagerViews views(managers, world_size);
    required(shared, "shared");
    required(streams, "streams");
    std::vector<SharedRegion> regions(world_size);
    for (int rank = 0; rank < world_size; ++rank) regions[rank] = unwrap(shared[rank]);
    UserBuffersManager::unshare_all(views.all(), regions,
                                    std::vector<Stream>(streams, streams + world_size));
  });
}

ub_status ub_shared_region_get_data(const ub_shared_region* shared, int rank, void** data,
                                    size_t* size) {
  return guarded([&] {
    const Peers& peers = unwrap(shared).peers();
    if (rank < 0 || rank >= peers.world_size) {
      detail::fail(ErrorCode::invalid_argument, "there is no rank {} among {}", rank,
                   peers.world_size);
    }
    required(data, "data") = peers.data[rank];
    if (size != nullptr) *size = peers.size[rank];
  });
}

ub_status ub_shared_region_get_peers(const ub_shared_region* shared, const void** peers) {
  return guarded([&] { required(peers, "peers") = &unwrap(shared).peers(); });
}

ub_status ub_shared_region_synchronize(const ub_shared_region* shared, ub_stream stream) {
  return guarded([&] { unwrap(shared).synchronize(stream); });
}

void ub_shared_region_destroy(ub_shared_region* shared) { delete object_of(shared); }
