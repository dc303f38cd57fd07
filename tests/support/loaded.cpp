#include "support/loaded.h"

#include <deque>

#include <reshard/reshard.h>

#include "support/scratch.h"

namespace reshard::test {

Loaded::Loaded(const std::string& model, const Layout& layout) : layout_(layout) {
  fill_from(open_checkpoint(data("models/" + model)));
}

Loaded::Loaded(Loaded& other, const Layout& layout) : layout_(layout) {
  std::vector<std::unique_ptr<ShardSource>> sources;
  for (Shards& shards : other.ranks_) {
    shards.poison_padding();
    const std::vector<Memory> memory = shards.memory();
    sources.push_back(std::make_unique<MemorySource>(other.layout_, static_cast<int>(sources.size()),
                                                     std::vector<ConstMemory>(memory.begin(), memory.end())));
  }
  fill_from(sources);
}

void Loaded::fill_from(const std::vector<std::unique_ptr<ShardSource>>& sources) {
  std::vector<ShardSource*> source_list(sources.size());
  for (std::size_t rank = 0; rank < sources.size(); ++rank) source_list[rank] = sources[rank].get();
  std::deque<MemorySink> sinks;
  std::vector<Sink*> sink_list(layout_.ranks());
  for (int rank = 0; rank < layout_.ranks(); ++rank) {
    sink_list[rank] = &sinks.emplace_back(layout_, rank, ranks_.emplace_back(layout_.buffers(rank)).memory());
  }
  Connection(ProcessGroup::alone(), source_list, sink_list).update(1);
}

}  // namespace reshard::test
