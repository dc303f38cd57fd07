#include "api/output.h"

#include "backends/files/companions.h"
#include "backends/files/engine_shards.h"
#include "interface/fail.h"
#include "interface/layout_tables.h"

namespace reshard {

files::Naming naming_for(const LayoutSpec& spec) {
  if (spec.is_hf()) return files::Naming::hub;
  if (spec.is_engine()) return files::Naming::engine;
  fail("'{}' is a trainer's layout; only hf and an engine's are written to files", spec.text());
}

Output::Output(const Destination& destination, const StoredModel& model, const LayoutSpec& spec, const Layout& layout)
    : folder_(destination.folder, {destination.overwrite, total_bytes(layout), model.inputs()}) {
  files::write_companions(draft(), layout, model.checkpoint().config, model.checkpoint().assets);
  if (naming_for(spec) == files::Naming::engine) files::write_shard_manifest(draft(), layout, spec.text());
}

}  // namespace reshard
