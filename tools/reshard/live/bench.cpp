#include <algorithm>

#include "commands.h"
#include "live/generated.h"
#include "live/rehearsal.h"

namespace reshard::cli {

void run_bench(const BenchArguments& arguments, const ProcessGroup& group) {
  const LiveArguments& live = arguments.live;
  Rehearsal rehearsal(live, group);
  std::optional<Layout> source;
  std::vector<int> source_ranks;
  rehearsal.together("reading the config", [&] {
    const LayoutSpec from(live.from);
    const LayoutSpec to(live.to);
    Model trained(Config::read(arguments.config), std::max(from.mtp_layers(), to.mtp_layers()));
    Model served = trained;
    if (arguments.master_dtype) trained.set_dtype(*arguments.master_dtype);
    if (live.dtype) served.set_dtype(*live.dtype);
    source = from.layout(trained);
    source_ranks = rehearsal.place(*source, to.layout(served, live.delivery));
  });

  std::vector<HeldRank> trainer;
  std::vector<std::unique_ptr<ShardSource>> sources;
  rehearsal.together("generating weights", [&] {
    for (const int rank : source_ranks) {
      generate(trainer.emplace_back(*source, rank));
      trainer.back().mirror_on(rehearsal.gpu());
      sources.push_back(trainer.back().as_source());
    }
  });

  const auto train = [&] {
    if (arguments.changed == 0) return;
    for (const HeldRank& rank : trainer) {
      toggle_some(rank, arguments.changed);
      rank.upload();
    }
  };
  // So that the last update has the weights as they were generated.
  if (live.updates % 2 == 1) rehearsal.together("changing weights", train);
  rehearsal.run(sources, train);
  rehearsal.together("checking the result", [&] {
    for (const HeldRank& target : rehearsal.targets())
      check_generated(target, *source, live.options.power_of_two_scales);
  });
  rehearsal.report();
}

}  // namespace reshard::cli
