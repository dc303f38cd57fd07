#include <algorithm>

#include "bench/harness.h"
#include "commands.h"
#include "interface/support/fail.h"
#include "interruption.h"
#include "tools/offline/load.h"

namespace reshard::cli {
namespace {

constexpr std::int64_t kWriteStepBytes = std::int64_t{8} << 20;

/// Lays `ranks` of `layout` out in memory, as a trainer would hold them.
std::vector<RankBuffers> lay_out(const StoredModel& model, const Layout& layout, const std::vector<int>& ranks) {
  std::vector<RankBuffers> held;
  std::vector<std::unique_ptr<Sink>> sinks;
  sinks.reserve(ranks.size());
  for (const int rank : ranks) sinks.push_back(held.emplace_back(layout, rank).as_sink());
  load(model, pointers_to(sinks));
  for (const RankBuffers& rank : held) rank.fill_padding_with_noise();
  return held;
}

void write(const RankBuffers& rank, const std::filesystem::path& folder, const checkpoints::Naming& naming) {
  checkpoints::RankWriter writer(folder, rank.layout(), rank.rank(), naming);
  for (std::size_t buffer = 0; buffer < rank.memory().size(); ++buffer) {
    const std::span<const std::byte> bytes = rank.memory()[buffer];
    for (std::int64_t at = 0; at < std::ssize(bytes); at += kWriteStepBytes) {
      stop_if_interrupted();
      writer.write(buffer, at, bytes.subspan(at, std::min(kWriteStepBytes, std::ssize(bytes) - at)));
      writer.flush();
    }
  }
  writer.close();
}

/// Process 0 makes the folder, and each process adds its target ranks.
void write_output(BenchHarness& harness, const ProcessGroup& group, const SyncArguments& arguments,
                  const StoredModel& model, const LayoutSpec& spec, const Layout& target) {
  defer_interruptions();
  std::optional<Output> output;
  harness.run_all("starting the output", [&] {
    if (group.process() == 0)
      output.emplace(arguments.destination, model, spec, target, arguments.live.options.power_of_two_scales);
  });
  const std::filesystem::path draft = harness.broadcast(output ? output->draft().string() : "");
  const std::string copied = harness.broadcast(output ? output->copied() : "");
  harness.run_all("writing the output", [&] {
    checkpoints::Naming naming = naming_for(model, spec, target);
    naming.copied = copied;
    for (const RankBuffers& rank : harness.targets()) write(rank, draft, naming);
  });
  harness.run_all("committing the output", [&] {
    stop_if_interrupted();
    if (output) output->commit();
  });
}

}  // namespace

void run_sync(const SyncArguments& arguments, const ProcessGroup& group) {
  const LiveArguments& live = arguments.live;
  BenchHarness harness(live, group);
  std::optional<StoredModel> model;
  std::optional<Layout> target;
  std::vector<RankBuffers> trainer;
  std::vector<std::unique_ptr<ShardSource>> sources;
  const bool writes = !arguments.destination.folder.empty();
  harness.run_all(writes ? "loading the model\nwith -o" : "loading the model\nno -o", [&] {
    const LayoutSpec to(live.to);
    model.emplace(arguments.model.folder, arguments.model.open);
    const Layout source = live.from.empty() ? model->layout() : model->source_layout(LayoutSpec(live.from));
    target = model->target_layout(to, live.dtype, live.delivery);
    if (writes && group.process() == 0)
      check_destination(arguments.destination, *model, to, *target, live.options.power_of_two_scales);
    const std::vector<int> ranks = harness.place(source, *target);

    if (live.from.empty()) {
      for (const int rank : ranks) sources.push_back(model->checkpoint().source(rank));
    } else {
      trainer = within(fmt::format("laying the model out as '{}'", live.from),
                       [&] { return lay_out(*model, source, ranks); });
      for (RankBuffers& rank : trainer) {
        rank.copy_to(harness.gpu());
        sources.push_back(rank.as_source());
      }
    }
  });

  harness.run(sources);
  if (writes) write_output(harness, group, arguments, *model, LayoutSpec(live.to), *target);
  harness.report(&model->checkpoint());
}

}  // namespace reshard::cli
