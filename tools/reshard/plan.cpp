#include <algorithm>
#include <fstream>

#include "api/data_plane.h"
#include "commands.h"
#include "interface/json.h"
#include "page/page.h"
#include "resharder/schedule.h"
#include "terminal.h"
#include "transforms/transform.h"

namespace reshard::cli {
namespace {

constexpr std::size_t kFlowsShown = 16;

/// As on a cluster: a process for each rank, or for each pair of ranks if they are colocated.
Hosting one_rank_each(const Layout& source, const Layout& target, Placement placement) {
  if (placement == Placement::separate)
    return Hosting::separate(source.ranks(), target.ranks(), source.ranks(), target.ranks());
  return Hosting::colocated(source.ranks(), target.ranks(), std::max(source.ranks(), target.ranks()));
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

Json describe_flows(const Planner& planner, std::optional<int> rank) {
  const Hosting& hosting = planner.hosting();
  Json flows = Json::array();
  std::int64_t moved = 0;
  std::int64_t crossing = 0;
  for (const auto& [from, to, bytes] :
       planner.flows(rank ? std::optional(hosting.target_process[*rank]) : std::nullopt)) {
    if (rank && to != *rank) continue;
    flows.push_back({{"source_rank", from}, {"target_rank", to}, {"bytes", bytes}});
    moved += bytes;
    if (hosting.source_process[from] != hosting.target_process[to]) crossing += bytes;
  }
  return {{"flows", std::move(flows)}, {"bytes_moved", moved}, {"bytes_between_processes", crossing}};
}

Json describe_rank(const Planner& planner, int rank) {
  const Options defaults;
  const Schedule schedule = make_schedule(
      planner, planner.hosting().target_process[rank],
      {choose_bucket_bytes(defaults, planner.target().layout(), planner.hosting()), defaults.group_bytes});
  return {{"rank", rank}, {"buckets_received", schedule.incoming.size()}, {"table_bytes", table_bytes(schedule)}};
}

void print(const Json& plan) {
  const auto bytes = [&](const char* key) { return format_bytes(plan.at(key).get<std::int64_t>()); };
  fmt::print("{} tensors; every target element is written exactly once\n", plan.at("tensors").get<std::int64_t>());
  for (const char* side : {"source", "target"}) {
    const std::vector<std::int64_t> sizes = as_integers(plan.at(side).at("bytes_by_rank"));
    fmt::print("{}  {}: {} rank{} of up to {}\n", side, plan.at(side).at("spec").get<std::string>(), sizes.size(),
               sizes.size() == 1 ? "" : "s", format_bytes(*std::ranges::max_element(sizes)));
  }
  fmt::print("moved   {}, of which {} between processes; gathering would deliver {}\n", bytes("bytes_moved"),
             bytes("bytes_between_processes"), bytes("bytes_if_gathered"));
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

void write_page(const std::filesystem::path& path, const Planner& planner, Json plan, const PlanArguments& arguments) {
  plan["config"] = arguments.config.string();
  plan["placement"] = arguments.placement == Placement::separate ? "in separate processes" : "colocated";
  const std::string page = make_page(planner, std::move(plan));
  std::ofstream file(path, std::ios::binary);
  if (!file) fail_with_errno<InputError>("cannot create {}", path.string());
  if (!(file << page).flush()) fail_with_errno("cannot write {}", path.string());
}

}  // namespace

void run_plan(const PlanArguments& arguments) {
  const LayoutSpec from(arguments.from);
  const LayoutSpec to(arguments.to);
  Model model(Config::read(arguments.config), std::max(from.mtp_layers(), to.mtp_layers()));
  const Layout source = from.layout(model);
  if (arguments.dtype) model.set_dtype(*arguments.dtype);
  const Layout target = to.layout(model);
  if (arguments.rank && (*arguments.rank < 0 || *arguments.rank >= target.ranks())) {
    fail("there is no rank {} among the {} of {}", *arguments.rank, target.ranks(), to.text());
  }

  const Planner planner(transforms::transformed_layout(source, target), target,
                        one_rank_each(source, target, arguments.placement));
  Json plan = describe_flows(planner, arguments.rank);
  plan["tensors"] = target.tensors().size();
  plan["source"] = describe(from.text(), source);
  plan["target"] = describe(to.text(), target);
  plan["bytes_if_gathered"] = gathered_bytes(target) / (arguments.rank ? target.ranks() : 1);
  if (arguments.rank) plan.update(describe_rank(planner, *arguments.rank));

  if (arguments.html) write_page(*arguments.html, planner, plan, arguments);
  if (arguments.json) return print_json(plan);
  print(plan);
}

}  // namespace reshard::cli
