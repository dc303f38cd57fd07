#include "api/output.h"

#include "backends/files/companions.h"
#include "backends/files/engine_shards.h"
#include "backends/files/output_config.h"
#include "interface/fail.h"
#include "interface/layout_tables.h"

namespace reshard {

files::Naming naming_for(const LayoutSpec& spec) {
  if (spec.is_hf()) return files::Naming::hub;
  if (spec.is_engine()) return files::Naming::engine;
  fail("'{}' is a trainer's layout; only hf and an engine's are written to files", spec.text());
}

void check_destination(const Destination& destination, const StoredModel& model, const LayoutSpec& spec,
                       const Layout& layout) {
  const Output trial(destination, model, spec, layout);
}

Output::Output(const Destination& destination, const StoredModel& model, const LayoutSpec& spec, const Layout& layout)
    : folder_(destination.folder, {destination.overwrite, total_bytes(layout), model.inputs()}) {
  const files::Naming naming = naming_for(spec);
  write_file(draft() / "config.json", files::output_config(model.checkpoint().config, layout, naming));
  files::copy_companions(model.checkpoint().assets, draft());
  if (naming == files::Naming::engine) files::write_shard_manifest(draft(), layout, spec.text());
}

}  // namespace reshard
