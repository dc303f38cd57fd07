#include "tools/offline/output.h"

#include <unordered_set>

#include "backends/checkpoints/output/companions.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// The weights may lie in a folder below the one that was named, or be links to files elsewhere.
std::vector<std::filesystem::path> inputs_of(const StoredModel& model) {
  std::vector<std::filesystem::path> inputs = model.inputs();
  inputs.insert(inputs.end(), {model.checkpoint().assets, model.checkpoint().config.origin()});
  std::unordered_set<const InputFile*> seen;
  for (const std::vector<checkpoints::Place>& places : model.checkpoint().places) {
    for (const checkpoints::Place& place : places) {
      if (seen.insert(place.file.get()).second) inputs.push_back(place.file->path());
    }
  }
  return inputs;
}

}  // namespace

checkpoints::Scales scales_for(const Layout& source, const Layout& target, bool power_of_two) {
  if (checkpoints::block_scales(source).empty() && !checkpoints::block_scales(target).empty()) {
    return power_of_two ? checkpoints::Scales::powers_of_two : checkpoints::Scales::exact;
  }
  if (power_of_two) fail("--power-of-two-scales needs --dtype fp8-block, and a model that is not quantised yet");
  return checkpoints::Scales::as_stored;
}

checkpoints::Naming naming_for(const StoredModel& model, const LayoutSpec& spec, const Layout& layout) {
  if (spec.is_hf()) return {};
  if (const vllm::Parallelism* grid = spec.as_vllm()) {
    return {true, grid->dp, grid->pp,
            vllm::cache_scales(model.model(spec), *grid, !checkpoints::block_scales(layout).empty())};
  }
  if (spec.is_engine()) return {.is_engine = true};
  fail("'{}' is a trainer's layout; only hf and an engine's are written to files", spec.text());
}

Output::Output(const Destination& destination, const StoredModel& model, const LayoutSpec& spec, const Layout& layout,
               bool power_of_two_scales)
    : companions_(checkpoints::list_companions(model.checkpoint().assets)),
      copied_(checkpoints::digest_companions(model.checkpoint().assets, companions_)),
      folder_(destination.folder, {destination.overwrite, total_bytes(layout), inputs_of(model), copied_}) {
  const checkpoints::Naming naming = naming_for(model, spec, layout);
  write_file(draft() / "config.json",
             checkpoints::output_config(model.checkpoint().config, layout, naming,
                                        scales_for(model.layout(), layout, power_of_two_scales)));
  checkpoints::copy_companions(model.checkpoint().assets, companions_, draft());
  if (naming.is_engine) checkpoints::write_shard_manifest(draft(), layout, naming, spec.text());
}

}  // namespace reshard
