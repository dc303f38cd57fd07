// The same engine is updated from an FSDP1, an FSDP2 and a Megatron trainer of four ranks, all in this process.
// Usage: any_trainer CONFIG

#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <reshard/reshard.h>

namespace {

using Bytes = std::vector<std::byte>;

constexpr int kRanks = 4;

std::unique_ptr<reshard::ShardSource> make_source(const std::string& trainer, const char* config, int rank,
                                                  reshard::BufferLookup lookup) {
  if (trainer == "FSDP1") return reshard::fsdp1_source(config, {.replicate = 2, .shard = 2}, rank, std::move(lookup));
  if (trainer == "FSDP2") return reshard::fsdp2_source(config, {.shard = 2, .tp = 2}, rank, std::move(lookup));
  return reshard::megatron_source(config, {.tp = 2, .pp = 2}, rank, std::move(lookup));
}

void update_from(const std::string& trainer, const char* config, reshard::Sink& engine) {
  // A real trainer has its parameters already. This one makes each when it is first asked for, with every weight equal.
  std::vector<std::map<std::string, Bytes>> parameters(kRanks);
  std::vector<std::unique_ptr<reshard::ShardSource>> owners;
  std::vector<reshard::ShardSource*> sources;
  for (int rank = 0; rank < kRanks; ++rank) {
    const auto lookup = [&own = parameters[rank]](const reshard::Buffer& buffer) -> reshard::ConstMemory {
      return own.try_emplace(buffer.name, buffer.bytes(), std::byte{0x3c}).first->second;
    };
    sources.push_back(owners.emplace_back(make_source(trainer, config, rank, lookup)).get());
  }
  const reshard::Report report = reshard::Connection(reshard::ProcessGroup::alone(), sources, {&engine}).update(1);
  std::cout << trainer << " gives the digest " << to_string(report.digest.value()) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: any_trainer CONFIG\n";
    return 2;
  }
  const reshard::Layout layout = reshard::make_layout("vllm", argv[1]);
  std::vector<Bytes> served;
  for (const reshard::Buffer& buffer : layout.buffers(0)) served.emplace_back(buffer.bytes());
  reshard::MemorySink engine(layout, 0, {served.begin(), served.end()});
  for (const char* trainer : {"FSDP1", "FSDP2", "Megatron"}) update_from(trainer, argv[1], engine);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
