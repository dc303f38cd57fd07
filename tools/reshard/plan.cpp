#include <algorithm>
#include <fstream>

#include "backends/transports/choices.h"
#include "commands.h"
#include "interface/support/file.h"
#include "interface/support/json.h"
#include "links.h"
#include "page/page.h"
#include "resharder/plan/schedule.h"
#include "resharder/transforms/transform_plan.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

constexpr std::size_t kFlowsShown = 16;

/// As on a cluster: a process for each rank, or for each pair of ranks if they are colocated.
RankPlacement one_rank_each(const Layout& source, const Layout& target, Placement placement) {
  if (placement == Placement::separate)
    return RankPlacement::separate(source.ranks(), target.ranks(), source.ranks(), target.ranks());
  return RankPlacement::colocated(source.ranks(), target.ranks(), std::max(source.ranks(), target.ranks()));
}

std::optional<Cluster> cluster_for(const Layout& source, const Layout& target, const PlanArguments& arguments) {
  if (!arguments.link_rate || !arguments.gpus_per_host) return std::nullopt;
  const int gpus = *arguments.gpus_per_host;
  const double rate = *arguments.link_rate;
  Cluster cluster;
  if (arguments.placement == Placement::separate) {
    cluster.add(source.ranks(), gpus, rate);
    cluster.add(target.ranks(), arguments.target_gpus_per_host.value_or(gpus),
                arguments.target_link_rate.value_or(rate));
  } else if (arguments.target_gpus_per_host || arguments.target_link_rate) {
    fail("{} needs --placement separate, since colocated sides have the same hosts",
         arguments.target_link_rate ? "--target-link-rate" : "--target-gpus-per-host");
  } else {
    cluster.add(std::max(source.ranks(), target.ranks()), gpus, rate);
  }
  return cluster;
}

Json describe(const std::string& spec, const Layout& layout) {
  return {{"spec", spec}, {"ranks", layout.ranks()}, {"bytes_by_rank", bytes_by_rank(layout)}};
}

/// What it takes to gather every whole tensor on every target rank.
std::int64_t gathered_bytes(const Layout& target) {
  const std::vector<DType> types = stored_types(target);
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < types.size(); ++index) {
    bytes += Buffer{{}, types[index], target.tensors()[index].shape, {}}.bytes();
  }
  return bytes * target.ranks();
}

Json describe_flows(const Planner& planner, std::optional<int> rank, BytesByPath* traffic) {
  const RankPlacement& placement = planner.placement();
  Json flows = Json::array();
  std::int64_t moved = 0;
  std::int64_t crossing = 0;
  for (const auto& [from, to, bytes] :
       planner.flows(rank ? std::optional(placement.target_process[*rank]) : std::nullopt, traffic)) {
    if (rank && to != *rank) continue;
    flows.push_back({{"source_rank", from}, {"target_rank", to}, {"bytes", bytes}});
    moved += bytes;
    if (placement.source_process[from] != placement.target_process[to]) crossing += bytes;
  }
  return {{"flows", std::move(flows)}, {"bytes_moved", moved}, {"bytes_between_processes", crossing}};
}

Json describe_rank(const Planner& planner, int rank) {
  const Options defaults;
  const Schedule schedule = make_schedule(
      planner, planner.placement().target_process[rank],
      {choose_bucket_bytes(defaults, planner.target().layout(), planner.placement()), defaults.group_bytes});
  return {{"rank", rank},
          {"buckets_received", schedule.passes.back().incoming.size()},
          {"table_bytes", table_bytes(schedule)}};
}

void print_links(const Json& plan) {
  const int hosts = plan.at("hosts").get<int>();
  const Json& busiest = plan.at("busiest_link");
  if (busiest.is_null()) return fmt::print("hosts   {}; no link carries anything\n", hosts);
  fmt::print("hosts   {}, with {} between them\n", hosts,
             format_bytes(plan.at("bytes_between_hosts").get<std::int64_t>()));
  fmt::print("bound   at least {:.4g} s: the busiest link is host {}'s {}, with {}\n",
             plan.at("least_seconds").get<double>(), busiest.at("host").get<int>(),
             busiest.at("direction").get<std::string>(), format_bytes(busiest.at("bytes").get<std::int64_t>()));
}

void print(const Json& plan) {
  const auto bytes = [&](const char* key) { return format_bytes(plan.at(key).get<std::int64_t>()); };
  fmt::print("{} tensors; every target element is written exactly once\n", plan.at("tensors").get<std::int64_t>());
  for (const char* side : {"source", "target"}) {
    const std::vector<std::int64_t> sizes = as_integers(plan.at(side).at("bytes_by_rank"));
    fmt::print("{}  {}: {} rank{} of up to {}\n", side, plan.at(side).at("spec").get<std::string>(), sizes.size(),
               sizes.size() == 1 ? "" : "s", format_bytes(*std::ranges::max_element(sizes)));
    if (!plan.at(side).contains("experts")) continue;
    const bool stacked = plan.at(side).at("experts") == "stacked";
    fmt::print("        with {}\n", stacked ? "stacked experts, as in transformers 5"
                                            : "separate experts, as in transformers 4; for 5, add experts=stacked");
  }
  fmt::print("moved   {}, of which {} between processes; gathering would deliver {}\n", bytes("bytes_moved"),
             bytes("bytes_between_processes"), bytes("bytes_if_gathered"));
  if (plan.contains("hosts")) print_links(plan);
  if (plan.contains("rank")) {
    fmt::print("rank {}  receives {} buckets, with {} of copy tables\n", plan.at("rank").get<int>(),
               plan.at("buckets_received").get<std::int64_t>(), bytes("table_bytes"));
  }
  const Json& flows = plan.at("flows");
  fmt::print("\nsource  target       bytes\n");
  for (std::size_t index = 0; index < std::min(flows.size(), kFlowsShown); ++index) {
    const Json& flow = flows[index];
    fmt::print("{:6}  {:6}  {:>10}\n", flow.at("source_rank").get<int>(), flow.at("target_rank").get<int>(),
               format_bytes(flow.at("bytes").get<std::int64_t>()));
  }
  if (flows.size() > kFlowsShown) fmt::print("and {} more; --json lists them all\n", flows.size() - kFlowsShown);
}

/// A pipe or a terminal loses nothing by being written.
void require_replaceable(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  if (!exists(status) || is_fifo(status) || is_character_file(status)) return;
  const InputFile file(path);
  if (file.size() == 0 || is_page(file.read(0, std::min<std::int64_t>(file.size(), 1024)))) return;
  fail("{} exists, and is not a page that reshard wrote; give --html another name", path.string());
}

void write_page(const std::filesystem::path& path, const Planner& planner, Json plan, const PlanArguments& arguments) {
  plan["config"] = arguments.config.string();
  plan["placement"] = arguments.placement == Placement::separate ? "in separate processes" : "colocated";
  const std::string page = make_page(planner, std::move(plan));
  require_replaceable(path);
  std::ofstream file(path, std::ios::binary);
  if (!file) fail_with_errno<InputError>("cannot create {}", path.string());
  if (!(file << page).flush()) fail_with_errno("cannot write {}", path.string());
}

}  // namespace

void run_plan(const PlanArguments& arguments) {
  const LayoutSpec from(arguments.from);
  const LayoutSpec to(arguments.to);
  Model model(Config::read(arguments.config), {.mtp_layers = std::max(from.mtp_layers(), to.mtp_layers())});
  const Layout source = from.layout(model);
  if (arguments.dtype) model.set_dtype(*arguments.dtype);
  const Layout target = to.layout(model);
  if (arguments.rank && (*arguments.rank < 0 || *arguments.rank >= target.ranks())) {
    fail("there is no rank {} among the {} of {}", *arguments.rank, target.ranks(), to.text());
  }

  const std::optional<Cluster> cluster = cluster_for(source, target, arguments);
  RankPlacement placement = one_rank_each(source, target, arguments.placement);
  if (cluster) placement.host = cluster->host_of_process;
  const Planner planner(transformed_layout(source, target), target, std::move(placement));
  BytesByPath traffic;
  Json plan = describe_flows(planner, arguments.rank, cluster ? &traffic : nullptr);
  plan["tensors"] = target.tensors().size();
  plan["source"] = describe(from.text(), source);
  plan["target"] = describe(to.text(), target);
  for (const auto& [side, spec] : {std::pair{"source", &from}, {"target", &to}}) {
    if (const std::optional<bool> stacked = spec->stacks_experts(model)) {
      plan[side]["experts"] = *stacked ? "stacked" : "separate";
    }
  }
  plan["bytes_if_gathered"] = gathered_bytes(target) / (arguments.rank ? target.ranks() : 1);
  if (arguments.rank) plan.update(describe_rank(planner, *arguments.rank));
  if (cluster) plan.update(describe_links(traffic, *cluster));

  if (arguments.html) write_page(*arguments.html, planner, plan, arguments);
  arguments.json ? print_json(plan) : print(plan);
}

}  // namespace reshard::cli
