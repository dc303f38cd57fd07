#include "bench/harness.h"

#include <algorithm>

#include "bench/baseline.h"
#include "interface/layout/casts.h"
#include "interface/support/host.h"
#include "interface/support/json.h"
#include "resharder/plan/planner.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::vector<int> ranks_on(int process, const std::vector<int>& process_of_rank) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(process_of_rank); ++rank) {
    if (process_of_rank[rank] == process) ranks.push_back(rank);
  }
  return ranks;
}

RankPlacement place_ranks(const Layout& source, const Layout& target, Placement placement, int processes) {
  if (placement == Placement::colocated) return RankPlacement::colocated(source.ranks(), target.ranks(), processes);
  if (processes < 2) fail("--placement separate needs 2 or more processes; start it with mpirun");
  return RankPlacement::separate(source.ranks(), target.ranks(), processes - processes / 2, processes / 2);
}

/// A logger's metrics are all real numbers, but in JSON a count is an integer.
Json describe(const Report& report) {
  Json figures;
  for (const auto& [name, value] : report.metrics()) {
    figures[name] = name.ends_with("_seconds") ? Json(value) : Json(static_cast<std::int64_t>(value));
  }
  return figures;
}

}  // namespace

BenchHarness::BenchHarness(const LiveArguments& arguments, const ProcessGroup& group, Collective& collective)
    : arguments_(arguments), group_(group), collective_(collective) {
  collective_.run_all(fmt::format("starting\n--updates {}\n--placement {}\n{} --floor\n--device {}", arguments.updates,
                                  arguments.placement == Placement::separate ? "separate" : "colocated",
                                  arguments.floor ? "with" : "no", arguments.device.is_gpu ? "cuda" : "cpu"),
                      [] {});
  const DeviceChoice& choice = arguments_.device;
  const std::vector<std::string> machines =
      collective_.all_gather("assigning the GPUs", choice.is_gpu ? machine_identity() : "");
  collective_.run_all("opening the GPUs", [&] {
    if (!choice.is_gpu) return;
    const auto turn = std::count(machines.begin(), machines.begin() + group_.process(), machines[group_.process()]);
    const auto count = std::max<std::ptrdiff_t>(std::ssize(cuda::list_gpus()), 1);
    gpu_ = &cuda::open_gpu(choice.ordinal.value_or(turn % count));
  });
}

std::vector<int> BenchHarness::place(const Layout& source, const Layout& target) {
  scales_for(source, target, arguments_.options.power_of_two_scales);  // Refuses that option where it has no effect.
  const RankPlacement placement =
      place_ranks(source_.emplace(source), target_.emplace(target), arguments_.placement, group_.processes());
  for (const int rank : ranks_on(group_.process(), placement.target_process))
    targets_.emplace_back(target, rank).copy_to(gpu_);
  return ranks_on(group_.process(), placement.source_process);
}

template <class Action>
double BenchHarness::time(Action action) {
  collective_.run_all("starting the clock", [] {});
  const Clock::time_point start = Clock::now();
  action();
  collective_.run_all("stopping the clock", [] {});
  return Seconds(Clock::now() - start).count();
}

void BenchHarness::run(const std::vector<std::unique_ptr<ShardSource>>& sources, const std::function<void()>& train) {
  std::vector<std::unique_ptr<Sink>> sinks;
  for (const RankBuffers& target : targets_) sinks.push_back(target.as_sink());
  Options options = arguments_.options;
  if (gpu_ != nullptr) options.device = gpu_->facts().ordinal;
  std::optional<Connection> connection;
  plan_seconds_ = time([&] { connection.emplace(group_, pointers_to(sources), pointers_to(sinks), options); });
  for (const std::string& warning : connection->warnings())
    say(fmt::format("warning: process {}: {}", group_.process(), warning));

  // Updates and copies take turns, so that both see the same machine.
  std::vector<double> updates;
  std::vector<std::function<void()>> copies;
  std::vector<std::vector<double>> copy_times;
  for (Version version = 1; version <= arguments_.updates; ++version) {
    collective_.run_all("filling the targets", [&] {
      for (const RankBuffers& target : targets_) target.fill_with_noise(version);
      if (train) train();
    });
    updates.push_back(time([&] { last_ = connection->update(version); }));
    if (!arguments_.floor) continue;
    collective_.run_all("preparing the plain copy", [&] {
      if (!copies.empty()) return;
      const DType to = prevailing_type(*target_).value_or(DType::u8);
      const DType from = prevailing_type(*source_).value_or(to);
      copies = baselines(total_bytes(*target_) / group_.processes(), from, to, last_.threads, gpu_);
      copy_times.resize(copies.size());
    });
    for (std::size_t way = 0; way < copies.size(); ++way) copy_times[way].push_back(time(copies[way]));
  }
  collective_.run_all("fetching the targets", [&] {
    for (const RankBuffers& target : targets_) target.fetch();
  });

  seconds_ = median(updates);
  floor_seconds_ = std::numeric_limits<double>::infinity();
  for (const std::vector<double>& seconds : copy_times) floor_seconds_ = std::min(floor_seconds_, median(seconds));
}

void BenchHarness::report(const checkpoints::Checkpoint* read) {
  std::int64_t wire_bytes = 0;
  std::int64_t buckets = 0;
  std::int64_t working_bytes = 0;
  std::int64_t device_bytes = 0;
  for (const std::string& text : collective_.all_gather(
           "reporting", Json{last_.bytes_sent, last_.buckets_sent, last_.working_bytes, last_.device_bytes}.dump())) {
    const std::vector<std::int64_t> counts = as_integers(parse_json(text));
    wire_bytes += counts.at(0);
    buckets += counts.at(1);
    working_bytes = std::max(working_bytes, counts.at(2));
    device_bytes = std::max(device_bytes, counts.at(3));
  }
  if (group_.process() != 0) return;

  const std::int64_t bytes = total_bytes(*target_);
  if (arguments_.json) {
    Json figures{{"seconds", seconds_},
                 {"plan_seconds", plan_seconds_},
                 {"updates", arguments_.updates},
                 {"processes", group_.processes()},
                 {"threads", last_.threads},
                 {"tensors", target_->tensors().size()},
                 {"target_bytes", bytes},
                 {"wire_bytes", wire_bytes},
                 {"buckets", buckets},
                 {"working_bytes", working_bytes}};
    figures["digest"] = last_.digest ? Json(to_string(*last_.digest)) : Json();
    if (gpu_ != nullptr) figures.update({{"device", gpu_->facts().name}, {"device_bytes", device_bytes}});
    figures["last_update"] = describe(last_);
    if (arguments_.floor) figures["floor_seconds"] = floor_seconds_;
    if (read != nullptr) figures.update({{"folder", read->folder.string()}, {"format", read->format}});
    return print_json(figures);
  }
  if (read != nullptr) print_line("read     {} ({})", read->folder.string(), read->format);
  fmt::print("moved    {} tensors, {}; {} between processes, in {} buckets\n", target_->tensors().size(),
             format_bytes(bytes), format_bytes(wire_bytes), buckets);
  fmt::print("connect  {:.4f} s, once; {} of working memory in a process\n", plan_seconds_,
             format_bytes(working_bytes));
  if (gpu_ != nullptr)
    fmt::print("device   {}; {} of its memory in a process\n", gpu_->facts().name, format_bytes(device_bytes));
  if (last_.digest) fmt::print("digest   {}\n", to_string(*last_.digest));
  fmt::print("update   {:.4f} s, the median of {}\n", seconds_, arguments_.updates);
  if (arguments_.floor)
    fmt::print("floor    {:.4f} s; an update takes {:.2f} times that\n", floor_seconds_, seconds_ / floor_seconds_);
}

}  // namespace reshard::cli
