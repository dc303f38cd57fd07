#include "tools/offline/convert.h"

#include "backends/checkpoints/output/config.h"
#include "commands.h"
#include "interface/layout/tables.h"
#include "interruption.h"
#include "names.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

void write(const StoredModel& model, const LayoutSpec& spec, const Layout& target, const ConvertArguments& arguments) {
  defer_interruptions();
  ProgressLine line("flushing to disk");
  convert(model, spec, target, arguments.destination, arguments.power_of_two_scales,
          [&](std::int64_t done, std::int64_t total) {
            stop_if_interrupted();
            line.show(done, total);
          });
}

}  // namespace

void run_convert(const ConvertArguments& arguments) {
  const LayoutSpec spec(arguments.to);
  // Block FP8 is for experts that are stored one by one, so stacks that have such a form too are cut apart.
  const auto kept = arguments.dtype == DType::f8_e4m3 ? checkpoints::KeptForm::none : checkpoints::KeptForm::published;
  std::optional<StoredModel> base;
  if (arguments.like) base.emplace(*arguments.like, checkpoints::OpenOptions{.keep = kept});
  checkpoints::OpenOptions options = arguments.model.open;
  if (spec.is_hf() && !base) options.keep = kept;
  const auto [model, dropped] = base ? open_like(arguments.model.folder, options, *base, arguments.dropped)
                                     : Merged{StoredModel(arguments.model.folder, options), {}};
  Layout target = model.target_layout(spec, arguments.dtype);
  if (base && spec.is_hf() && !arguments.dtype) target = with_types_of(*base, target);

  write(model, spec, target, arguments);
  print_line("read {} ({})", model.checkpoint().folder.string(), model.checkpoint().format);
  if (base) print_line("read the base model {} ({})", base->checkpoint().folder.string(), base->checkpoint().format);
  for (const std::string& name : model.checkpoint().excluded) print_line("excluded {}", name);
  // Quantising makes the base's scales anew.
  const std::set<std::string> scales = checkpoints::block_scales(target);
  for (const std::string& name : dropped) {
    if (arguments.dropped == Dropped::omit && scales.contains(name)) continue;
    print_line("{} {}", arguments.dropped == Dropped::copy ? "copied from the base model" : "omitted", name);
  }
  print_line("wrote {} as {} ({}) to {}", count_of(target.tensors().size(), "tensor"), spec.text(),
             format_bytes(total_bytes(target)), arguments.destination.folder.string());
}

}  // namespace reshard::cli
