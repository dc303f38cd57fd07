#include <algorithm>

#include "bench/harness.h"
#include "commands.h"
#include "interface/support/fail.h"
#include "interruption.h"

namespace reshard::cli {
namespace {

constexpr std::int64_t kWriteStepBytes = std::int64_t{8} << 20;

/// Collective. Fills the `trainer`'s ranks from the checkpoint, whose own ranks are divided among the processes.
void load(const StoredModel& model, const std::vector<RankBuffers>& trainer, const ProcessGroup& group,
          Seconds timeout) {
  std::vector<std::unique_ptr<ShardSource>> sources;
  for (int rank = group.process(); rank < model.layout().ranks(); rank += group.processes()) {
    sources.push_back(model.checkpoint().source(rank));
  }
  std::vector<std::unique_ptr<Sink>> sinks;
  sinks.reserve(trainer.size());
  for (const RankBuffers& rank : trainer) sinks.push_back(rank.as_sink());
  Connection(group, pointers_to(sources), pointers_to(sinks), {.timeout = timeout}).update(0);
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
void write_output(const BenchHarness& harness, const ProcessGroup& group, Collective& collective,
                  const SyncArguments& arguments, const StoredModel& model, const LayoutSpec& spec,
                  const Layout& target) {
  defer_interruptions();
  std::unique_ptr<checkpoints::OutputFolder> output;
  collective.run_all("starting the output", [&] {
    if (group.process() == 0)
      output = start_output(arguments.destination, model, spec, target, arguments.live.options.power_of_two_scales);
  });
  const auto broadcast = [&](std::string_view text) { return collective.all_gather("sharing a path", text).front(); };
  const std::filesystem::path draft = broadcast(output ? output->draft().string() : "");
  const std::string copied = broadcast(output ? output->copied() : "");
  collective.run_all("writing the output", [&] {
    checkpoints::Naming naming = naming_for(model, spec, target);
    naming.copied = copied;
    for (const RankBuffers& rank : harness.targets()) write(rank, draft, naming);
  });
  collective.run_all("committing the output", [&] {
    stop_if_interrupted();
    if (output) output->commit();
  });
}

}  // namespace

void run_sync(const SyncArguments& arguments, const ProcessGroup& group) {
  const LiveArguments& live = arguments.live;
  Collective collective(control_of(group), live.options.timeout);
  BenchHarness harness(live, group, collective);
  std::optional<StoredModel> model;
  std::optional<Layout> target;
  std::vector<RankBuffers> trainer;
  std::vector<std::unique_ptr<ShardSource>> sources;
  const bool writes = !arguments.destination.folder.empty();
  collective.run_all(writes ? "loading the model\nwith -o" : "loading the model\nno -o", [&] {
    const LayoutSpec to(live.to);
    model.emplace(arguments.model.folder, arguments.model.open);
    const Layout source =
        live.from.empty() ? model->layout() : without_addends(model->source_layout(LayoutSpec(live.from)));
    target = model->target_layout(to, live.dtype, live.delivery);
    if (writes && group.process() == 0) {
      // This throws now what would otherwise be thrown after the updates.
      const auto trial = start_output(arguments.destination, *model, to, *target, live.options.power_of_two_scales);
    }
    for (const int rank : harness.place(source, *target)) {
      if (live.from.empty()) {
        sources.push_back(model->checkpoint().source(rank));
      } else {
        trainer.emplace_back(source, rank);
      }
    }
  });

  if (!live.from.empty()) {
    within(fmt::format("laying the model out as '{}'", live.from),
           [&] { load(*model, trainer, group, live.options.timeout); });
    collective.run_all("placing the trainer", [&] {
      for (RankBuffers& rank : trainer) {
        rank.fill_padding_with_noise();
        rank.copy_to(harness.gpu());
        sources.push_back(rank.as_source());
      }
    });
  }
  harness.run(sources);
  if (writes) write_output(harness, group, collective, arguments, *model, LayoutSpec(live.to), *target);
  harness.report(&model->checkpoint());
}

}  // namespace reshard::cli
