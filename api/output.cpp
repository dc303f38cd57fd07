#include "api/output.h"

#include <unordered_set>

#include "backends/files/companions.h"
#include "backends/files/engine_shards.h"
#include "interface/fail.h"
#include "interface/layout_tables.h"

namespace reshard {
namespace {

/// The weights may lie in a folder below the one that was named, or be links to files elsewhere.
std::vector<std::filesystem::path> inputs_of(const StoredModel& model) {
  std::vector<std::filesystem::path> inputs = model.inputs();
  inputs.insert(inputs.end(), {model.checkpoint().assets, model.checkpoint().config.origin()});
  std::unordered_set<const InputFile*> seen;
  for (const std::vector<files::Place>& places : model.checkpoint().places) {
    for (const files::Place& place : places) {
      if (seen.insert(place.file.get()).second) inputs.push_back(place.file->path());
    }
  }
  return inputs;
}

}  // namespace

files::Scales scales_for(const Layout& source, const Layout& target, bool power_of_two) {
  if (files::block_scales(source).empty() && !files::block_scales(target).empty()) {
    return power_of_two ? files::Scales::powers_of_two : files::Scales::exact;
  }
  if (power_of_two) fail("--power-of-two-scales needs --dtype fp8-block, and a model that is not quantised yet");
  return files::Scales::as_stored;
}

files::Naming naming_for(const StoredModel& model, const LayoutSpec& spec, const Layout& layout) {
  if (spec.is_hf()) return {};
  if (const vllm::Parallelism* grid = spec.as_vllm()) {
    return {true, grid->dp, grid->pp,
            vllm::cache_scales(model.model(spec), *grid, !files::block_scales(layout).empty())};
  }
  if (spec.is_engine()) return {.is_engine = true};
  fail("'{}' is a trainer's layout; only hf and an engine's are written to files", spec.text());
}

void check_destination(const Destination& destination, const StoredModel& model, const LayoutSpec& spec,
                       const Layout& layout, bool power_of_two_scales) {
  const Output trial(destination, model, spec, layout, power_of_two_scales);
}

Output::Output(const Destination& destination, const StoredModel& model, const LayoutSpec& spec, const Layout& layout,
               bool power_of_two_scales)
    : companions_(files::list_companions(model.checkpoint().assets)),
      folder_(destination.folder, {destination.overwrite, total_bytes(layout), inputs_of(model), companions_}) {
  const files::Naming naming = naming_for(model, spec, layout);
  write_file(draft() / "config.json", files::output_config(model.checkpoint().config, layout, naming,
                                                           scales_for(model.layout(), layout, power_of_two_scales)));
  files::copy_companions(model.checkpoint().assets, companions_, draft());
  if (naming.is_engine) files::write_shard_manifest(draft(), layout, naming, spec.text());
}

}  // namespace reshard
