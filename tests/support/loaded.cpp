#include "support/loaded.h"

#include <deque>

#include <reshard/reshard.h>

#include "support/models.h"

namespace reshard::test {
namespace {

/// A target cannot have addends.
Layout as_target(const Layout& layout) {
  std::vector<std::vector<Buffer>> ranks(layout.ranks());
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    ranks[rank] = layout.buffers(rank);
    for (Buffer& buffer : ranks[rank]) {
      for (Piece& piece : buffer.pieces) piece.addend = 0;
    }
  }
  return Layout(ranks);
}

void subtract_addends(Shards& shards) {
  for (std::size_t index = 0; index < shards.buffers().size(); ++index) {
    for (const Piece& piece : shards.buffers()[index].pieces) {
      if (piece.addend == 0) continue;
      for_each_element(piece, [&](std::int64_t, std::int64_t place) {
        add_to_bf16(&shards.memory(index)[2 * place], -piece.addend);
      });
    }
  }
}

}  // namespace

Loaded::Loaded(const std::string& model, const Layout& layout) : layout_(layout) {
  fill_from(open_checkpoint(model_folder(model)));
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
  const Layout target = as_target(layout_);
  std::deque<MemorySink> sinks;
  std::vector<Sink*> sink_list(layout_.ranks());
  for (int rank = 0; rank < layout_.ranks(); ++rank) {
    sink_list[rank] = &sinks.emplace_back(target, rank, ranks_.emplace_back(layout_.buffers(rank)).memory());
  }
  Connection(ProcessGroup::alone(), source_list, sink_list).update(1);
  for (Shards& shards : ranks_) subtract_addends(shards);
}

}  // namespace reshard::test
