#include "api/convert.h"

#include <atomic>
#include <csignal>

#include "commands.h"
#include "interface/fail.h"
#include "interface/layout_tables.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

std::atomic<bool> interrupted = false;

/// The first signal asks the work to stop and clean up; a second ends the program.
void stop_on_signals() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup, and a shell's background jobs, ask for some of these to be ignored.
    struct sigaction before {};
    ::sigaction(signal, nullptr, &before);
    if (before.sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
  }
}

void write(const StoredModel& model, const LayoutSpec& spec, const Layout& target, const Destination& destination) {
  stop_on_signals();
  try {
    ProgressLine line("syncing");
    convert(model, spec, target, destination, [&](std::int64_t done, std::int64_t total) {
      if (interrupted) fail<SystemError>("interrupted");
      line.show(done, total);
    });
  } catch (const SystemError&) {
    if (interrupted) fail<SystemError>("interrupted; {} was left as it was", destination.folder.string());
    throw;
  }
  for (const std::string& name : model.checkpoint().excluded) fmt::print("excluded {}\n", printable(name));
}

}  // namespace

void run_convert(const ConvertArguments& arguments) {
  const LayoutSpec spec(arguments.to);
  std::optional<StoredModel> base;
  if (arguments.like) base.emplace(*arguments.like);
  const auto [model, dropped] = base ? open_like(arguments.model.folder, arguments.model.open, *base, arguments.dropped)
                                     : Merged{StoredModel(arguments.model.folder, arguments.model.open), {}};
  Layout target = model.target_layout(spec, arguments.dtype);
  if (base && spec.is_hf() && !arguments.dtype) target = with_types_of(*base, target);

  write(model, spec, target, arguments.destination);
  for (const std::string& name : dropped) {
    fmt::print("{} {}\n", arguments.dropped == Dropped::copy ? "copied from the base model" : "omitted",
               printable(name));
  }
  fmt::print("wrote {} tensors as {} ({}) to {}\n", target.tensors().size(), spec.text(),
             format_bytes(total_bytes(target)), printable(arguments.destination.folder.string()));
}

}  // namespace reshard::cli
