// This prepares the folder that convert and sync write to.
#pragma once

#include <filesystem>
#include <memory>

#include "api/stored_model.h"
#include "backends/checkpoints/output/companions.h"
#include "backends/checkpoints/output/config.h"
#include "backends/checkpoints/output/folder.h"
#include "backends/checkpoints/safetensors/writer.h"

namespace reshard {

struct Destination {
  std::filesystem::path folder;
  bool overwrite = false;
  checkpoints::Replacements small_files = {};  ///< What it gets in place of some of the model's.
};

/// How the target comes by its block scales. Throws InputError if they are to be powers of two, but none is worked out.
checkpoints::Scales scales_for(const Layout& source, const Layout& target, bool power_of_two);

/// Throws InputError for a trainer's layout, which has no files of ours.
[[nodiscard]] checkpoints::Naming naming_for(const StoredModel& model, const LayoutSpec& spec, const Layout& layout);

/// A folder that has all of a checkpoint but the weights. RankWriters add those, with its copied() in their Naming.
[[nodiscard]] std::unique_ptr<checkpoints::OutputFolder> start_output(const Destination& destination,
                                                                      const StoredModel& model, const LayoutSpec& spec,
                                                                      const Layout& layout, bool power_of_two_scales);

}  // namespace reshard
