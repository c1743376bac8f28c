// Loads a file into regions on every rank, with a progress line. Each rank reads only one part.
//
//     mpirun -n 2 load_file model.safetensors

#include <userbuffers/mpi.hpp>
#include <userbuffers/userbuffers.hpp>

#include <algorithm>
#include <iostream>
#include <vector>

namespace {

/// An engine would take a region for each tensor.
constexpr std::uint64_t region_bytes = 256 << 20;

void run(const char* path) {
  ub::UserBuffersManager manager(ub::mpi_bootstrap(MPI_COMM_WORLD),
                                 {.device = ub::Device::local_rank(), .heap_size = 0});
  ub::Communicator comm{manager};

  ub::GdsStreamReader reader;
  reader.collective_open(comm, path);
  manager.reserve(reader.size());
  if (manager.rank() == 0) {
    reader.set_progress_callback([&reader](std::size_t done, std::size_t /*total*/) {
      std::cerr << "\rloading: " << (reader.position() + done) * 100 / reader.size() << '%';
    });
  }

  std::vector<ub::Region> regions;
  while (reader.position() < reader.size()) {
    regions.push_back(manager.allocate(std::min(region_bytes, reader.size() - reader.position())));
    reader.collective_read(comm, regions.back());
  }
  if (manager.rank() != 0) return;
  std::cerr << '\n';
  std::cout << reader.size() << " bytes are in " << regions.size() << " regions on each of "
            << manager.world_size() << " ranks: " << reader.last_read().reason << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: load_file FILE\n";
    return 2;
  }
  MPI_Init(&argc, &argv);
  int status = 0;
  try {
    run(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';  // Every rank has the same one.
    status = 1;
  }
  MPI_Finalize();
  return status;
}
