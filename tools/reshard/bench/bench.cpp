#include <algorithm>

#include "bench/generated.h"
#include "bench/harness.h"
#include "commands.h"

namespace reshard::cli {

void run_bench(const BenchArguments& arguments, const ProcessGroup& group) {
  const LiveArguments& live = arguments.live;
  Collective collective(control_of(group), live.options.timeout);
  BenchHarness harness(live, group, collective);
  std::optional<Layout> source;
  std::vector<int> source_ranks;
  collective.run_all("reading the config", [&] {
    const LayoutSpec from(live.from);
    const LayoutSpec to(live.to);
    Model trained(Config::read(arguments.config), {.mtp_layers = std::max(from.mtp_layers(), to.mtp_layers())});
    Model served = trained;
    if (arguments.master_dtype) trained.set_dtype(*arguments.master_dtype);
    if (live.dtype) served.set_dtype(*live.dtype);
    source = without_addends(from.layout(trained));
    source_ranks = harness.place(*source, to.layout(served, live.delivery));
  });

  std::vector<RankBuffers> trainer;
  std::vector<std::unique_ptr<ShardSource>> sources;
  collective.run_all("generating weights", [&] {
    for (const int rank : source_ranks) {
      generate(trainer.emplace_back(*source, rank));
      trainer.back().copy_to(harness.gpu());
      sources.push_back(trainer.back().as_source());
    }
  });

  const auto train = [&] {
    if (arguments.changed == 0) return;
    for (const RankBuffers& rank : trainer) {
      toggle_some(rank, arguments.changed);
      rank.upload();
    }
  };
  // So that the last update has the weights as they were generated.
  if (live.updates % 2 == 1) collective.run_all("changing weights", train);
  harness.run(sources, train);
  collective.run_all("checking the result", [&] {
    for (const RankBuffers& target : harness.targets())
      check_generated(target, *source, live.options.power_of_two_scales);
  });
  harness.report();
}

}  // namespace reshard::cli
