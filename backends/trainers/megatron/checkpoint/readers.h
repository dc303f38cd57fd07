// These read Megatron's two kinds of checkpoint.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/torch/dcp.h"
#include "backends/models/config.h"
#include "backends/trainers/megatron/settings.h"
#include "backends/trainers/megatron/sharded_tensor.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_megatron_rank_folder(std::string_view name);

/// Megatron's `torch` format: a folder `mp_rank_*` for each rank that holds something of its own.
[[nodiscard]] std::optional<Contents> read_megatron_ranks(const std::filesystem::path& folder, const Config& config);

/// The start of the key under which Megatron, from 0.19 on, saves its arguments.
constexpr std::string_view kMegatronCommonState = "common_state/";

[[nodiscard]] bool is_megatron(const Dcp& dcp);

/// Megatron's `torch_dist` format. Nullopt if it holds no weights.
[[nodiscard]] std::optional<Contents> read_megatron_dist(const std::shared_ptr<const Dcp>& dcp, const Config& config);

// The two readers share the rest.

/// The settings in the `args` of a state that Megatron saved in `file`; none if it has none.
[[nodiscard]] megatron::Settings megatron_settings_of(Value state, const std::filesystem::path& file);

/// Those in what verl and Megatron-Bridge save instead, in or near `folder`; none if there is nothing.
[[nodiscard]] megatron::Settings megatron_settings_near(const std::filesystem::path& folder);

/// `stored`, whose pieces are those of the parameter `key`, under each name that it has on the hub.
[[nodiscard]] std::vector<StoredBuffer> with_copies(const megatron::Parameters& parameters, const megatron::Key& key,
                                                    StoredBuffer stored);

}  // namespace reshard::checkpoints
