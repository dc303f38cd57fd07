// Every process is one rank of an FSDP2 trainer and one rank of a vLLM engine.
// Usage: mpirun -n 2 fsdp_to_vllm CONFIG

#include <iostream>
#include <map>
#include <string>
#include <vector>

#include <reshard/mpi.h>
#include <reshard/reshard.h>

namespace {

using Bytes = std::vector<std::byte>;

void train(const char* config) {
  const reshard::ProcessGroup group = reshard::mpi_group(MPI_COMM_WORLD);
  const int rank = group.process();

  // A real trainer has its parameters already. This one makes each when it is first asked for.
  std::map<std::string, Bytes> masters;
  const auto find_parameter = [&](const reshard::Buffer& buffer) -> reshard::ConstMemory {
    return masters.try_emplace(buffer.name, buffer.bytes()).first->second;
  };
  // fsdp1_source and megatron_source are called in the same way.
  const auto source =
      reshard::fsdp2_source(config, {.shard = group.processes()}, rank, find_parameter, reshard::DType::f32);

  const reshard::Layout engine = reshard::make_layout("vllm:tp=" + std::to_string(group.processes()), config);
  std::vector<Bytes> served;
  for (const reshard::Buffer& buffer : engine.buffers(rank)) served.emplace_back(buffer.bytes());
  reshard::MemorySink sink(engine, rank, {served.begin(), served.end()});

  reshard::Connection connection(group, {source.get()}, {&sink});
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
