#include "api/load.h"

#include <reshard/connection.h>

#include "resharder/cpu/cpu_device.h"
#include "resharder/updater.h"

namespace reshard {

void load(const StoredModel& model, std::span<Sink* const> sinks) {
  if (sinks.empty()) return;
  const Layout& target = sinks.front()->layout();
  Hosting hosting = Hosting::colocated(model.layout().ranks(), target.ranks(), 1);
  std::ranges::fill(hosting.target_process, Hosting::kAbsent);
  for (const Sink* sink : sinks) hosting.target_process[sink->rank()] = 0;

  const Options defaults;
  const Schedule schedule =
      make_schedule(Planner(model.layout(), target, hosting), 0, {kMinBucketBytes, defaults.group_bytes, false});
  const std::vector<std::unique_ptr<ShardSource>> sources = model.sources();
  const ProcessGroup group = ProcessGroup::alone();
  Agreement agreement(control_of(group), defaults.timeout);
  CpuDevice device(1);
  Wiring wiring;
  wiring.control = &control_of(group);
  Updater(schedule, {pointers_to(sources), {sinks.begin(), sinks.end()}}, wiring, device, agreement).update(0);
}

}  // namespace reshard
