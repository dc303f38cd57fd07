#include "backends/checkpoints/formats.h"

#include <algorithm>
#include <array>

#include "backends/checkpoints/hub_reader.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/checkpoints/torch/dcp.h"
#include "backends/trainers/fsdp/checkpoint/readers.h"
#include "backends/trainers/megatron/checkpoint/readers.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

struct Format {
  bool (*owns)(std::string_view name);
  std::optional<Contents> (*read)(const fs::path& folder, const Config& config);
};

bool is_optimizer(std::string_view step) {
  return step == "opt" || step == "optim" || step.starts_with("optim_") || step.starts_with("optimizer");
}

bool is_wanted(const Dcp::Entry& entry) {
  if (!entry.is_tensor) return entry.key.starts_with(kMegatronCommonState);
  // Megatron's keys are not nested, and may start with "chained_0.optimizer.".
  const bool optimizer = std::any_of(entry.path.begin(), entry.path.end() - 1, is_optimizer) ||
                         fmt::format(".{}", entry.key).find(".optimizer.") != std::string::npos;
  return !optimizer && !is_extra_state(entry.key);
}

/// FSDP and Megatron both save in DCP.
std::optional<Contents> read_dcp(const fs::path& folder, const Config& config) {
  const auto dcp = std::make_shared<const Dcp>(folder, is_wanted);
  return is_megatron(*dcp) ? read_megatron_dist(dcp, config) : read_fsdp_dcp(dcp);
}

constexpr std::array kTrainerFormats{
    Format{is_fsdp_rank_file, read_fsdp},
    Format{is_megatron_rank_folder, read_megatron_ranks},
    Format{is_dcp_file, read_dcp},
    Format{is_dcp_safetensors_file, read_dcp_safetensors},
};

}  // namespace

bool is_checkpoint_file(std::string_view name) { return is_trainer_file(name) || is_model_file(name); }

bool is_trainer_file(std::string_view name) {
  return std::ranges::any_of(kTrainerFormats, [&](const Format& format) { return format.owns(name); });
}

std::optional<Contents> read_trainer_files(const fs::path& folder, const Config& config) {
  const std::vector<std::string> names = list_folder(folder);
  for (const Format& format : kTrainerFormats) {
    if (std::ranges::none_of(names, format.owns)) continue;
    if (std::optional<Contents> contents = format.read(folder, config)) return contents;
  }
  return std::nullopt;
}

bool is_model_file(std::string_view name) { return is_engine_shard_file(name) || is_hub_file(name); }

Contents read_model_files(const fs::path& folder) {
  if (std::ranges::any_of(list_folder(folder), is_engine_shard_file)) return read_engine_shards(folder);
  return read_hub_file(choose_hub_file(folder));
}

}  // namespace reshard::checkpoints
