#include "tools/offline/inspect.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "commands.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/support/json.h"
#include "names.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

std::int64_t parameters(const Layout& layout) {
  std::int64_t count = 0;
  for (const Tensor& tensor : layout.tensors()) count += element_count(tensor.shape);
  return count;
}

Json or_null(const std::optional<std::string>& text) { return text ? Json(*text) : Json(); }

Json describe(const checkpoints::Checkpoint& checkpoint, const Inspection& inspection) {
  Json tensors = Json::array();
  for (const auto& [tensor, dtype, parts, axes, replicas] : inspection.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"dtype", to_string(dtype)},
                       {"shape", tensor.shape},
                       {"parts", parts},
                       {"cut_axes", axes},
                       {"replicas", replicas}});
  }
  return {{"folder", checkpoint.folder.string()},
          {"format", checkpoint.format},
          {"model_type", checkpoint.config.text("model_type")},
          {"layout",
           {{"spec", or_null(inspection.spec)},
            {"ranks", checkpoint.layout.ranks()},
            {"bytes_by_rank", bytes_by_rank(checkpoint.layout)}}},
          {"parameters", parameters(checkpoint.layout)},
          {"tensors", std::move(tensors)},
          {"unexpected", inspection.unexpected},
          {"digest", inspection.digest ? Json(to_string(*inspection.digest)) : Json()},
          {"complete", !inspection.problem},
          {"problem", or_null(inspection.problem)}};
}

std::string describe_sharding(const TensorSummary& summary) {
  std::string cut = summary.parts <= 1
                        ? "whole"
                        : fmt::format("{} parts along {} {}", summary.parts, summary.axes.size() == 1 ? "axis" : "axes",
                                      fmt::join(summary.axes, ", "));
  if (summary.replicas > 1) cut += fmt::format(", {} copies", summary.replicas);
  return cut;
}

/// A line for each set of tensors that differ only in the numbers in their names.
void print_tensors(const std::vector<TensorSummary>& tensors) {
  std::map<std::vector<std::string>, std::vector<const TensorSummary*>> alike;
  for (const TensorSummary& summary : tensors) {
    alike[{name_pattern(summary.tensor.name), std::string(to_string(summary.dtype)), to_string(summary.tensor.shape),
           describe_sharding(summary)}]
        .push_back(&summary);
  }
  std::vector<std::vector<std::string>> rows{{"tensor", "count", "type", "shape", "stored"}};
  for (const auto& [key, members] : alike) {
    rows.push_back({members.size() == 1 ? members.front()->tensor.name : key[0], std::to_string(members.size()), key[1],
                    key[2], key[3]});
  }
  print_table(rows);
}

void print(const checkpoints::Checkpoint& checkpoint, const Inspection& inspection) {
  const Layout& layout = checkpoint.layout;
  const std::vector<std::int64_t> sizes = bytes_by_rank(layout);
  const std::string model_type = checkpoint.config.text("model_type");
  std::vector<std::vector<std::string>> rows{
      {"folder", checkpoint.folder.string()},
      {"format", checkpoint.format},
      {"model", fmt::format("{}{}, {}", model_type.empty() ? "" : model_type + ": ",
                            count_of(layout.tensors().size(), "tensor"), count_of(parameters(layout), "parameter"))},
      {"layout", sizes.size() == 1 && !inspection.spec
                     ? fmt::format("1 rank of {}", format_bytes(sizes.front()))
                     : fmt::format("{}{} of up to {}, {} in all", inspection.spec ? *inspection.spec + ": " : "",
                                   count_of(sizes.size(), "rank"), format_bytes(std::ranges::max(sizes)),
                                   format_bytes(total_bytes(layout)))},
      {"complete", inspection.problem                  ? "no"
                   : inspection.checked_against_config ? "yes: it has all of every tensor that its config calls for"
                                                       : "yes, as far as its shards go; no family lists its tensors"}};
  if (!inspection.unexpected.empty()) rows.push_back({"unexpected", some_of(inspection.unexpected)});
  if (inspection.digest) rows.push_back({"digest", to_string(*inspection.digest)});
  print_table(rows);
  fmt::print("\n");
  print_tensors(inspection.tensors);
}

}  // namespace

void run_inspect(const InspectArguments& arguments) {
  const checkpoints::Checkpoint checkpoint = [&] {
    try {
      return checkpoints::Checkpoint::open(arguments.model.folder, arguments.model.open);
    } catch (const InputError& error) {
      // A script that asks whether a save has finished gets its answer in the same place.
      if (arguments.json) print_json({{"complete", false}, {"problem", error.what()}});
      throw;
    }
  }();
  const Inspection inspection = inspect(checkpoint, arguments.model.folder, arguments.options);
  arguments.json ? print_json(describe(checkpoint, inspection)) : print(checkpoint, inspection);
  if (inspection.problem) fail("{}", *inspection.problem);
}

}  // namespace reshard::cli
