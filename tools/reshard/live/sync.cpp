#include "api/load.h"
#include "commands.h"
#include "live/rehearsal.h"

namespace reshard::cli {
namespace {

/// Lays `ranks` of `layout` out in memory, as a trainer would hold them.
std::vector<HeldRank> lay_out(const StoredModel& model, const Layout& layout, const std::vector<int>& ranks) {
  std::vector<HeldRank> held;
  std::vector<std::unique_ptr<Sink>> sinks;
  for (const int rank : ranks) sinks.push_back(held.emplace_back(layout, rank).as_sink());
  load(model, pointers_to(sinks));
  for (const HeldRank& rank : held) rank.fill_padding_with_noise();
  return held;
}

void write(const HeldRank& rank, const std::filesystem::path& folder, files::Naming naming) {
  files::RankWriter writer(folder, rank.layout(), rank.rank(), naming);
  for (std::size_t buffer = 0; buffer < rank.memory().size(); ++buffer) writer.write(buffer, 0, rank.memory()[buffer]);
  writer.close();
}

}  // namespace

void run_sync(const SyncArguments& arguments, const ProcessGroup& group) {
  const LiveArguments& live = arguments.live;
  Rehearsal rehearsal(live, group);
  std::optional<files::Naming> naming;
  std::optional<Output> output;
  std::vector<HeldRank> trainer;
  std::vector<std::unique_ptr<ShardSource>> sources;
  const bool writes = !arguments.destination.folder.empty();
  rehearsal.together(writes ? "loading the model\nwith -o" : "loading the model\nno -o", [&] {
    const LayoutSpec to(live.to);
    if (writes) naming = naming_for(to);
    const StoredModel model(arguments.model.folder, arguments.model.open);
    const Layout source = live.from.empty() ? model.layout() : model.source_layout(LayoutSpec(live.from));
    const Layout target = model.target_layout(to, live.dtype, live.delivery);
    const std::vector<int> ranks = rehearsal.place(source, target);
    if (writes && group.process() == 0) output.emplace(arguments.destination, model, to, target);

    if (live.from.empty()) {
      for (const int rank : ranks) sources.push_back(model.checkpoint().source(rank));
    } else {
      trainer = lay_out(model, source, ranks);
      for (const HeldRank& rank : trainer) sources.push_back(rank.as_source());
    }
  });

  rehearsal.run(sources);

  if (writes) {
    const std::filesystem::path draft = rehearsal.broadcast(output ? output->draft().string() : "");
    rehearsal.together("writing the output", [&] {
      for (const HeldRank& target : rehearsal.targets()) write(target, draft, *naming);
    });
    rehearsal.together("committing the output", [&] {
      if (output) output->commit();
    });
  }
  rehearsal.report();
}

}  // namespace reshard::cli
