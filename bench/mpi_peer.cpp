#include <mpi.h>

#include <array>
#include <climits>
#include <string_view>

#include "contender.hpp"

namespace ub::bench {

void add_mpi(Field& field, Platform& platform, std::size_t bytes) {
  // Indexed by DataType and by ReduceOp.
  const std::array<MPI_Datatype, 6> types{MPI_FLOAT,  MPI_DATATYPE_NULL, MPI_DATATYPE_NULL,
                                          MPI_DOUBLE, MPI_INT32_T,       MPI_INT64_T};
  const std::array<MPI_Op, 4> ops{MPI_SUM, MPI_OP_NULL, MPI_MIN, MPI_MAX};
  const auto type_of = [types](const Workload& work) { return types[static_cast<int>(work.type)]; };
  const auto op_of = [ops](const Workload& work) { return ops[static_cast<int>(work.op)]; };

  field.contenders.push_back(
      {"mpi", Contender::Role::peer, platform.allocate(bytes), platform.allocate(bytes),
       [=](const void* input, void* output, const Workload& work) {
         MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, static_cast<int>(work.count),
                       type_of(work), op_of(work), MPI_COMM_WORLD);
       },
       [=](const Workload& work) {
         return type_of(work) != MPI_DATATYPE_NULL && op_of(work) != MPI_OP_NULL &&
                work.count <= INT_MAX;
       }});

  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  const std::string_view text = version.data();
  field.notes.push_back("mpi: MPI_Allreduce of " +
                        std::string(text.substr(0, text.find_first_of(",\n"))) +
                        ", which has no 16-bit types and no avg");
}

}  // namespace ub::bench
