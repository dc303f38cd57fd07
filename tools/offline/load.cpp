#include "tools/offline/load.h"

#include <reshard/connection.h>

#include "backends/devices/cpu/cpu_device.h"
#include "resharder/update/updater.h"

namespace reshard {

void load(const StoredModel& model, std::span<Sink* const> sinks) {
  if (sinks.empty()) return;
  const Layout& target = sinks.front()->layout();
  RankPlacement placement = RankPlacement::colocated(model.layout().ranks(), target.ranks(), 1);
  std::ranges::fill(placement.target_process, RankPlacement::kAbsent);
  for (const Sink* sink : sinks) placement.target_process[sink->rank()] = 0;

  const Options defaults;
  const Schedule schedule =
      make_schedule(Planner(model.layout(), target, placement), 0, {kMinBucketBytes, defaults.group_bytes, false});
  const std::vector<std::unique_ptr<ShardSource>> sources = model.sources();
  const ProcessGroup group = ProcessGroup::alone();
  Collective collective(control_of(group), defaults.timeout);
  CpuDevice device(1);
  const Channels channels{.control = &control_of(group)};
  Updater(schedule, {pointers_to(sources), {sinks.begin(), sinks.end()}}, channels, device, collective).update(0);
}

}  // namespace reshard
