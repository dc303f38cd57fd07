#include "tools/offline/convert.h"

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
  std::optional<StoredModel> base;
  if (arguments.like) base.emplace(*arguments.like, checkpoints::OpenOptions{.keep = checkpoints::KeptForm::published});
  checkpoints::OpenOptions options = arguments.model.open;
  if (spec.is_hf() && !base) options.keep = checkpoints::KeptForm::published;
  const auto [model, dropped] = base ? open_like(arguments.model.folder, options, *base, arguments.dropped)
                                     : Merged{StoredModel(arguments.model.folder, options), {}};
  Layout target = model.target_layout(spec, arguments.dtype);
  if (base && spec.is_hf() && !arguments.dtype) target = with_types_of(*base, target);

  write(model, spec, target, arguments);
  print_line("read {} ({})", model.checkpoint().folder.string(), model.checkpoint().format);
  if (base) print_line("read the base model {} ({})", base->checkpoint().folder.string(), base->checkpoint().format);
  for (const std::string& name : model.checkpoint().excluded) print_line("excluded {}", name);
  for (const std::string& name : dropped) {
    print_line("{} {}", arguments.dropped == Dropped::copy ? "copied from the base model" : "omitted", name);
  }
  print_line("wrote {} as {} ({}) to {}", count_of(target.tensors().size(), "tensor"), spec.text(),
             format_bytes(total_bytes(target)), arguments.destination.folder.string());
}

}  // namespace reshard::cli
