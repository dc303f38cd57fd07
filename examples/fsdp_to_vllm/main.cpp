// Every process is one rank of an FSDP2 trainer and one rank of a vLLM engine.
// Usage: mpirun -n 2 fsdp_to_vllm CONFIG

#include <iostream>
#include <string>
#include <vector>

#include <reshard/mpi.h>
#include <reshard/reshard.h>

namespace {

/// Stands in for a framework's parameters: memory for each of a rank's buffers.
std::vector<std::vector<std::byte>> allocate(const reshard::Layout& layout, int rank) {
  std::vector<std::vector<std::byte>> parameters;
  for (const reshard::Buffer& buffer : layout.buffers(rank)) parameters.emplace_back(buffer.bytes());
  return parameters;
}

void train(const char* config) {
  const reshard::ProcessGroup group = reshard::mpi_group(MPI_COMM_WORLD);
  const int rank = group.process();
  const std::string ranks = std::to_string(group.processes());
  const reshard::Layout trainer = reshard::make_layout("fsdp2:shard=" + ranks, config, {.dtype = reshard::DType::f32});
  const reshard::Layout engine = reshard::make_layout("vllm:tp=" + ranks, config);

  auto masters = allocate(trainer, rank);
  auto served = allocate(engine, rank);
  reshard::MemorySource source(trainer, rank, {masters.begin(), masters.end()});
  reshard::MemorySink sink(engine, rank, {served.begin(), served.end()});

  reshard::Connection connection(group, {&source}, {&sink});
  for (reshard::Version step = 1; step <= 3; ++step) {
    // The optimizer would change `masters` here.
    connection.update(step);
    if (rank == 0) std::cout << "the engine has version " << sink.version().value_or(0) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: mpirun -n 2 fsdp_to_vllm CONFIG\n";
    return 2;
  }
  MPI_Init(&argc, &argv);
  try {
    train(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
