#include "tools/offline/convert.h"

#include "backends/checkpoints/output/config.h"
#include "commands.h"
#include "interface/layout/tables.h"
#include "interruption.h"
#include "names.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

void write(const StoredModel& model, const LayoutSpec& spec, const Layout& target, const Destination& destination,
           bool power_of_two_scales) {
  defer_interruptions();
  ProgressLine line("flushing to disk");
  convert(model, spec, target, destination, power_of_two_scales, [&](std::int64_t done, std::int64_t total) {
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
  auto [model, dropped, notes, small_files] = base
                                                  ? open_like(arguments.model.folder, options, *base, arguments.dropped)
                                                  : Merged{StoredModel(arguments.model.folder, options)};
  const bool follows_types =
      base && spec.is_hf() &&
      (!arguments.dtype || (arguments.dtype == DType::f8_e4m3 && !checkpoints::block_scales(base->layout()).empty()));
  Layout target = model.target_layout(spec, follows_types ? std::nullopt : arguments.dtype);
  if (follows_types) target = with_types_of(*base, target);
  // Scales that are made anew are of the base's kind.
  const bool like_powers = follows_types && checkpoints::has_power_of_two_scales(base->checkpoint().config) &&
                           checkpoints::block_scales(model.layout()).empty() &&
                           !checkpoints::block_scales(target).empty();

  write(model, spec, target, {arguments.destination.folder, arguments.destination.overwrite, std::move(small_files)},
        arguments.power_of_two_scales || like_powers);
  print_line("read {} ({})", model.checkpoint().folder.string(), model.checkpoint().format);
  if (base) print_line("read the base model {} ({})", base->checkpoint().folder.string(), base->checkpoint().format);
  for (const std::string& name : model.checkpoint().excluded) print_line("excluded {}", name);
  for (const std::string& note : notes) print_line("{}", note);
  for (const std::string& name : dropped) {
    print_line("{} {}", arguments.dropped == Dropped::copy ? "copied from the base model" : "omitted", name);
  }
  print_line("wrote {} as {} ({}) to {}", count_of(target.tensors().size(), "tensor"), spec.text(),
             format_bytes(total_bytes(target)), arguments.destination.folder.string());
}

}  // namespace reshard::cli
