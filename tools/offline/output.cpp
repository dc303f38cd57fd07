#include "tools/offline/output.h"

#include "backends/checkpoints/safetensors/engine_shards.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// The weights may lie in a folder below the one that was named, or be links to files elsewhere.
std::vector<std::filesystem::path> inputs_of(const StoredModel& model) {
  std::vector<std::filesystem::path> inputs = model.inputs();
  inputs.insert(inputs.end(), {model.checkpoint().assets, model.checkpoint().config.origin()});
  for (const InputFile* file : model.checkpoint().files()) inputs.push_back(file->path());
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

std::unique_ptr<checkpoints::OutputFolder> start_output(const Destination& destination, const StoredModel& model,
                                                        const LayoutSpec& spec, const Layout& layout,
                                                        bool power_of_two_scales) {
  const std::filesystem::path& assets = model.checkpoint().assets;
  const std::vector<std::filesystem::path> companions = checkpoints::list_companions(assets);
  checkpoints::OutputFolder::Terms terms{destination.overwrite, total_bytes(layout), inputs_of(model),
                                         checkpoints::digest_companions(assets, companions)};
  auto output = std::make_unique<checkpoints::OutputFolder>(destination.folder, std::move(terms));
  const checkpoints::Naming naming = naming_for(model, spec, layout);
  write_file(output->draft() / "config.json",
             checkpoints::output_config(model.checkpoint().config, layout, naming,
                                        scales_for(model.layout(), layout, power_of_two_scales)));
  checkpoints::copy_companions(assets, companions, destination.small_files, output->draft());
  if (naming.is_engine) checkpoints::write_shard_manifest(output->draft(), layout, naming, spec.text());
  return output;
}

}  // namespace reshard
