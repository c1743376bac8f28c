#pragma once

#include <array>
#include <memory>
#include <string>

#include "bootstrap/group.hpp"
#include "bootstrap/nodes.hpp"
#include "device/driver.hpp"
#include "transport/control/peer_links.hpp"
#include "transport/rings.hpp"

namespace ub::detail {

/// A port has Rings for each. The pipeline's links go to this rank's counterparts, and those of the
/// FIFOs to every rank of the other nodes. Both are in rank order.
enum class Purpose { pipeline, fifos };
inline constexpr std::size_t purposes = 2;

struct PortShape {
  int channels;  ///< Of the pipeline.
  int fifo_channels;
  std::uint32_t fifo_slot_bytes;
};

/// The Rings of a communicator, by Purpose. Graphs hold their addresses, so they may outlive a
/// Port.
struct PortMemory {
  PortMemory(const Nodes& nodes, MemoryDriver& driver, const PortShape& shape)
      : rings{
            Rings{
                nullptr, shape.channels, static_cast<int>(nodes.counterparts(nodes.rank()).size()),
                static_cast<std::uint32_t>(ring_slot_bytes / shrinkage_among(nodes.world_size()))},
            Rings{nullptr, shape.fifo_channels, static_cast<int>(nodes.far().size()),
                  shape.fifo_slot_bytes}},
        memory(driver.create_pinned(rings[0].size() + rings[1].size())) {
    rings[0].base = memory->data();
    rings[1].base = memory->data() + rings[0].size();
  }

  [[nodiscard]] const Rings& of(Purpose purpose) const {
    return rings[static_cast<std::size_t>(purpose)];
  }

  std::array<Rings, purposes> rings;
  MemoryPointer memory;
};

/// Carries the messages of one communicator's Rings. Dropping it waits for nobody: what was posted
/// is still delivered.
class Port {
 public:
  virtual ~Port() = default;

  /// Whether a rank has dropped its port, and all that it sent has been counted.
  [[nodiscard]] virtual bool has_closed(int rank) const = 0;
  /// The ranks that hear of this port's closing, since it has a connection to them or needs one.
  [[nodiscard]] virtual RankSet contacts() = 0;
  /// Sends what has been posted and counts what has arrived, unless another thread is doing so.
  /// It never waits, and makes no CUDA call. Whether anything moved.
  virtual bool serve() noexcept = 0;
  /// Serves until what has been posted has left, or a short while.
  virtual void drain() noexcept = 0;
  /// Cuts its connections, and drops what is on its way. It never touches its memory again.
  virtual void stop() noexcept = 0;
};

/// Who serves a port while a call runs.
enum class Server { caller, progress_thread };

/// A manager's way to other nodes, with the progress thread. The peers hear that this rank has left
/// only after all that its ports have sent.
class Fabric : public FarLinks {
 public:
  /// Collective over `group`, whose ranks are on `nodes`.
  virtual std::shared_ptr<Port> open_port(Group& group, const Nodes& nodes,
                                          const PortMemory& memory, Server server) = 0;
  /// The library, and its transports to the other nodes.
  [[nodiscard]] virtual std::string describe() const = 0;
};

/// Connects this rank to every rank of the other nodes. Collective.
std::shared_ptr<Fabric> open_ucx(Group& group, const Nodes& nodes);

/// The file and version of UCX, or why there is none. It loads it.
std::string describe_ucx();

}  // namespace ub::detail
