#include "adapters/c/boundary.hpp"

using namespace ub;
using namespace ub::detail::c;

namespace {

/// Makes the collective `call`, or refuses it on every rank if its result has nowhere to go.
template <class Call>
ub_status register_with(ub_manager* manager, ub_registration** registration, Call call) {
  return guarded([&] {
    UserBuffersManager& object = unwrap(manager);
    if (registration == nullptr) {
      object.refuse_setup(ErrorCode::invalid_argument, "the argument registration is NULL");
    }
    *registration = wrap(call(object));
  });
}

/// Makes a `call` that involves no other rank, so a refusal waits for none.
template <class Call>
ub_status register_alone(ub_manager* manager, ub_registration** registration, Call call) {
  return guarded([&] {
    ub_registration*& result = required(registration, "registration");
    result = wrap(call(unwrap(manager)));
  });
}

}  // namespace

ub_status ub_register_memory(ub_manager* manager, const void* data, size_t bytes,
                             ub_registration** registration) {
  return register_with(manager, registration,
                       [&](auto& object) { return object.register_memory(data, bytes); });
}

ub_status ub_register_virtual_memory(ub_manager* manager, const void* data, size_t bytes,
                                     ub_registration** registration) {
  return register_alone(manager, registration,
                        [&](auto& object) { return object.register_virtual_memory(data, bytes); });
}

ub_status ub_register_memory_locally(ub_manager* manager, const void* data, size_t bytes,
                                     ub_registration** registration) {
  return register_alone(manager, registration,
                        [&](auto& object) { return object.register_memory_locally(data, bytes); });
}

ub_status ub_register_graph_inputs(ub_manager* manager, ub_registration** registration) {
  return register_with(manager, registration,
                       [](auto& object) { return object.register_graph_inputs(); });
}

size_t ub_registration_mapped_bytes(const ub_registration* registration) {
  return registration != nullptr ? object_of(registration)->mapped_bytes() : 0;
}

void ub_registration_destroy(ub_registration* registration) { delete object_of(registration); }
