#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>

#include <sys/resource.h>

#include "bench/job.h"
#include "command_line.h"
#include "commands.h"
#include "interruption.h"
#include "terminal.h"
#include "words.h"

namespace reshard::cli {
namespace {

constexpr int kBenchUpdates = 15;

std::string layouts_and(std::string_view examples) {
  return fmt::format(R"(Layouts (sizes default to 1):
  hf                                        whole tensors under hub names
  fsdp1:shard=N,replicate=N                 flat parameters
  fsdp2:shard=N,replicate=N,tp=N            DTensor shards
  megatron:tp=N,pp=N,vpp=N,dp=N,ep=N,etp=N  also first=N, last=N (those stages' layers) and mtp=N
  vllm:tp=N,pp=N,dp=N,ep=N,release=0.35     ep is 1 or tp x dp; release is 0.35 or 0.10
  sglang:tp=N,pp=N,dp=N,ep=N,fuse=0|1       dp (of attention) and ep divide tp; fuse is for the shared expert

Examples:{})",
                     examples);
}

std::vector<std::pair<std::string, DType>> plain_types() {
  return {{"bf16", DType::bf16}, {"fp16", DType::f16}, {"fp32", DType::f32}};
}

void add_target(const Command& command, std::string& to, std::optional<DType>& dtype) {
  command.word("--to", "SPEC", "The target's layout", to)->required();
  auto types = plain_types();
  types.emplace_back("fp8-block", DType::f8_e4m3);
  command.choice("--dtype", "The target's type (default: as stored for hf, the config's for an engine)", dtype, types);
}

void add_scales(const Command& command, bool& power_of_two) {
  command.flag("--power-of-two-scales", "With fp8-block, round each scale up to a power of two", power_of_two);
}

void add_placement(const Command& command, Placement& placement) {
  command.choice<Placement>("--placement", "Whether trainer and engine ranks share processes (default: colocated)",
                            placement, {{"colocated", Placement::colocated}, {"separate", Placement::separate}});
}

void add_reading(const Command& command, checkpoints::OpenOptions& open) {
  command.word("--config", "FILE", "The model's config.json, if the checkpoint has none", open.config);
  command.repeated("--exclude", "GLOB", "Leave out the tensors whose names match", open.exclude, std::identity());
  command.repeated("--rename", "OLD=NEW", "Replace a prefix of tensor names", open.rename, parse_pair);
}

void add_model(const Command& command, ModelArguments& model) {
  command.word("MODEL", "", "A checkpoint folder of any kind", model.folder)->required();
  add_reading(command, model.open);
}

CLI::Option* add_destination(const Command& command, Destination& destination) {
  CLI::Option* output = command.word("-o,--output", "OUT", "The folder to write", destination.folder);
  command.flag("--overwrite", "Replace a checkpoint that is already at OUT", destination.overwrite)->needs(output);
  return output;
}

DeviceChoice parse_device(const std::string& word) {
  constexpr std::string_view kNumbered = "cuda:";
  if (word.starts_with(kNumbered)) return {true, parse_index(word.substr(kNumbered.size()))};
  if (word != "cpu" && word != "cuda") fail("'{}' is not one of cpu|cuda|cuda:N", word);
  return {word == "cuda"};
}

void add_live(const Command& command, LiveArguments& live) {
  Options& options = live.options;
  add_target(command, live.to, live.dtype);
  add_scales(command, options.power_of_two_scales);
  command.choice<TransportChoice>("--transport",
                                  "How buckets travel (default: auto; shm or CUDA IPC on a host, and else mpi or nccl)",
                                  options.transport,
                                  {{"auto", TransportChoice::automatic},
                                   {"shm", TransportChoice::shared_memory},
                                   {"mpi", TransportChoice::network},
                                   {"nccl", TransportChoice::nccl}});
  command.parsed("--device", "cpu|cuda|cuda:N",
                 "Where the ranks' weights are (default: cpu); cuda assigns the GPUs in turn", live.device,
                 parse_device);
  const CLI::Option* memory =
      command.parsed("--device-memory", "SIZE", "The most GPU memory for a process's buckets (default: 512MiB)",
                     options.device_bytes, parse_size);
  const CLI::Option* freeing =
      command.negation("--free-device-memory", "Free that memory between updates", options.keep_device_memory);
  command.parsed("--bucket-size", "SIZE", "The size of a bucket and of a group of tensors, such as 4KiB or 512MiB",
                 options.bucket_bytes, [&](const std::string& word) { return options.group_bytes = parse_size(word); });
  command.choice<Delivery>("--deliver", "In place (the default), or for hf as groups of whole tensors", live.delivery,
                           {{"shards", Delivery::shards}, {"tensors", Delivery::tensors}});
  add_placement(command, live.placement);
  command.parsed("--updates", "N", "How many updates to run", live.updates, parse_count);
  command.parsed("--threads", "N", "Copying threads in each process (default: its share of the cores)", options.threads,
                 parse_count);
  command.parsed("--timeout", "SECONDS", "How long to wait for other processes (default: 300)", options.timeout,
                 [](const std::string& word) { return Seconds(parse_real(word)); });
  command.negation("--no-digest", "Do not prove each update by its digest", options.digest);
  command.flag("--compare-replicas", "Refuse an update if the source's replicas differ", options.compare_replicas);
  command.flag("--json", "Print the figures as JSON", live.json);
  command.check([&live, memory, freeing] {
    for (const CLI::Option* option : {memory, freeing}) {
      if (!option->empty() && !live.device.is_gpu) fail("{} needs --device cuda", option->get_name());
    }
    if (live.options.delta && live.updates < 2)
      fail("--delta needs --updates 2 or more, since the first sends everything");
  });
}

Command declare(CLI::App& program, ConvertArguments& arguments) {
  const Command command(program, "convert", "Rewrite a checkpoint for Hugging Face or an engine, offline",
                        layouts_and(R"(
  reshard convert runs/global_step_200/actor --to hf --like Qwen3-8B -o merged
  reshard convert Qwen3-8B --to vllm:tp=4 -o shards
  reshard convert Qwen3-8B --lora runs/adapter --to hf --dtype fp8-block -o merged-fp8
  reshard convert critic --to hf --exclude 'v_head.*' --dtype bf16 -o merged)"));
  add_model(command, arguments.model);
  add_target(command, arguments.to, arguments.dtype);
  add_scales(command, arguments.power_of_two_scales);
  command.word("--lora", "DIR", "Merge this PEFT adapter into the model", arguments.model.open.lora);
  add_destination(command, arguments.destination)->required();
  CLI::Option* like =
      command.word("--like", "BASE", "Follow this model, but for what training changed", arguments.like);
  command
      .choice<Dropped>("--dropped", "What to do about tensors that BASE has and MODEL lacks (default: refuse)",
                       arguments.dropped,
                       {{"refuse", Dropped::refuse}, {"copy", Dropped::copy}, {"omit", Dropped::omit}})
      ->needs(like);
  return command;
}

Command declare(CLI::App& program, SyncArguments& arguments) {
  const Command command(program, "sync", "Run live updates from a checkpoint's weights, alone or under mpirun",
                        layouts_and(R"(
  mpirun -n 4 reshard sync Qwen3-8B --from fsdp2:shard=4 --to vllm:tp=4 --updates 5 --floor
  mpirun -n 4 reshard sync Qwen3-8B --from megatron:tp=2 --to vllm:tp=2 --placement separate -o shards
  reshard sync Qwen3-8B --from fsdp1:shard=8 --to hf --deliver tensors --bucket-size 512MiB)"));
  add_model(command, arguments.model);
  command.word("--from", "SPEC", "First lay MODEL out in memory as this trainer would", arguments.live.from);
  add_live(command, arguments.live);
  command.flag("--delta", "After the first update, send only what has changed", arguments.live.options.delta);
  command.flag("--floor", "Also time a plain copy of as many bytes", arguments.live.floor);
  add_destination(command, arguments.destination);
  return command;
}

Command declare(CLI::App& program, BenchArguments& arguments) {
  const Command command(program, "bench", "Time live updates of generated weights against a plain copy, and check them",
                        layouts_and(R"(
  mpirun -n 2 reshard bench config.json --from fsdp2:shard=2 --to vllm:tp=2 --json
  mpirun -n 8 reshard bench config.json --from megatron:tp=2,pp=2 --to vllm:tp=4 --placement separate)"));
  arguments.live.updates = kBenchUpdates;
  arguments.live.floor = true;
  command.word("CONFIG", "", "A config.json, or the folder with it", arguments.config)->required();
  command.word("--from", "SPEC", "The trainer's layout", arguments.live.from)->required();
  command.choice("--master-dtype", "The trainer's type (default: the config's)", arguments.master_dtype, plain_types());
  add_live(command, arguments.live);
  command.parsed("--delta", "SHARE", "Change this share of the weights before each update, and send only the changes",
                 arguments.changed, [&](const std::string& word) {
                   const double share = parse_real(word);
                   if (share > 1) fail("a share is from 0 to 1, not {}", word);
                   arguments.live.options.delta = true;
                   return share;
                 });
  return command;
}

Command declare(CLI::App& program, PlanArguments& arguments) {
  const Command command(program, "plan", "Check a pair of layouts and show who sends what to whom; needs no weights",
                        layouts_and(R"(
  reshard plan config.json --from fsdp2:shard=8 --to vllm:tp=4 --html plan.html
  reshard plan config.json --from fsdp2:shard=64 --to vllm:tp=8,dp=8 --gpus-per-host 8 --link-rate 400Gbit
  reshard plan config.json --from megatron:pp=4,dp=8,ep=8 --to vllm:tp=8,ep=8 --rank 0 --json)"));
  command.word("CONFIG", "", "A config.json, or the folder with it", arguments.config)->required();
  command.word("--from", "SPEC", "The trainer's layout", arguments.from)->required();
  add_target(command, arguments.to, arguments.dtype);
  add_placement(command, arguments.placement);
  CLI::Option* rank = command.parsed("--rank", "R", "Only the work that this target rank does at connect time",
                                     arguments.rank, parse_index);
  CLI::Option* gpus = command.parsed("--gpus-per-host", "N", "How many consecutive ranks share a host",
                                     arguments.gpus_per_host, parse_count);
  CLI::Option* rate =
      command.parsed("--link-rate", "RATE", "Of a host's whole link, each way, such as 400Gbit; names the busiest",
                     arguments.link_rate, parse_rate);
  gpus->needs(rate->needs(gpus)->excludes(rank));
  command
      .parsed("--target-gpus-per-host", "N", "For a separate target, if its hosts differ",
              arguments.target_gpus_per_host, parse_count)
      ->needs(gpus);
  command.parsed("--target-link-rate", "RATE", "Likewise", arguments.target_link_rate, parse_rate)->needs(rate);
  command.word("--html", "FILE", "Also draw the whole plan as one web page", arguments.html)->excludes(rank);
  command.flag("--json", "Print the plan as JSON", arguments.json);
  return command;
}

Command declare(CLI::App& program, InspectArguments& arguments) {
  const Command command(program, "inspect",
                        "Show a checkpoint's format, layout and tensors, and whether it is complete",
                        R"(Exit status: 0 complete; 2 incomplete or unreadable.

Examples:
  reshard inspect runs/global_step_200/actor
  reshard inspect shards --digest --json)");
  add_model(command, arguments.model);
  command.flag("--digest", "Read the weights, and give a digest that is the same in any layout",
               arguments.options.digest);
  command.flag("--compare-replicas", "Read every replica, and fail if they differ", arguments.options.compare_replicas);
  command.flag("--json", "Print every tensor, as JSON", arguments.json);
  return command;
}

Command declare(CLI::App& program, VerifyArguments& arguments) {
  const Command command(program, "verify", "Check that two checkpoints hold the same weights, whatever their layouts",
                        R"(Values a and b agree if |a - b| <= atol + rtol * max(|a|, |b|), or if both are NaN.
--config and --exclude apply to both checkpoints, and --rename to the first.
Exit status: 0 the same; 1 different; 2 either is damaged or unreadable.

Examples:
  reshard verify Qwen3-8B shards
  reshard verify runs/global_step_200/critic merged --exclude 'v_head.*' --rtol 0.004)");
  command.word("FIRST", "", "A checkpoint folder of any kind", arguments.folders[0])->required();
  command.word("SECOND", "", "Another", arguments.folders[1])->required();
  add_reading(command, arguments.open);
  command.parsed("--atol", "X", "The absolute tolerance (default: 0)", arguments.tolerance.absolute, parse_real);
  command.parsed("--rtol", "X", "The relative tolerance (default: 0)", arguments.tolerance.relative, parse_real);
  command.flag("--json", "Print every tensor's errors, as JSON", arguments.json);
  return command;
}

Command declare_doctor(CLI::App& program, bool& json) {
  const Command command(program, "doctor",
                        "Try each device and transport on this machine, and say why any does not work",
                        R"(Examples:
  reshard doctor
  CUDA_VISIBLE_DEVICES=2,3 reshard doctor --json)");
  command.flag("--json", "Print the findings as JSON", json);
  return command;
}

int run(int argc, char** argv, std::optional<Job>& job) {
  CLI::App program("Moves model weights from any training layout to an inference engine's.", "reshard");
  program.set_version_flag("--version", "reshard " RESHARD_VERSION);
  program.require_subcommand(0, 1);
  program.footer(R"(Examples:
  reshard convert Qwen3-8B --to vllm:tp=4 -o shards
  reshard verify Qwen3-8B shards
  mpirun -n 2 reshard bench config.json --from fsdp2:shard=2 --to vllm:tp=2
  reshard plan --help

Exit status: 0 done; 1 verify found a difference; 2 bad input or usage; 3 a failure while running.)");

  ConvertArguments convert;
  SyncArguments sync;
  BenchArguments bench;
  PlanArguments plan;
  InspectArguments inspect;
  VerifyArguments verify;
  bool doctor_json = false;
  ExitStatus status = kDone;
  const std::vector<std::pair<Command, std::function<void()>>> commands{
      {declare(program, convert), [&] { run_convert(convert); }},
      {declare(program, sync), [&] { run_sync(sync, job.emplace(sync.live.options.timeout).group()); }},
      {declare(program, bench), [&] { run_bench(bench, job.emplace(bench.live.options.timeout).group()); }},
      {declare(program, plan), [&] { run_plan(plan); }},
      {declare(program, inspect), [&] { run_inspect(inspect); }},
      {declare(program, verify), [&] { status = run_verify(verify); }},
      {declare_doctor(program, doctor_json), [&] { run_doctor(doctor_json); }}};
  try {
    program.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? kDone : kBadInput;
  }

  for (const auto& [command, action] : commands) {
    if (!command.chosen()) continue;
    action();
    return status;
  }
  fmt::print(stderr, "{}", program.help());
  return kBadInput;
}

/// A checkpoint may have a file for each of a thousand ranks, and they are all open at once.
void allow_many_files() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

/// Memory can also run out where nothing may throw: JSON's destructors allocate.
void fail_instead_of_aborting() {
  static const std::string kMessage = "reshard: " + explain(std::bad_alloc()) + "\n";
  static const std::terminate_handler kUsual = std::set_terminate([] {
    try {
      if (const std::exception_ptr failure = std::current_exception()) std::rethrow_exception(failure);
    } catch (const std::bad_alloc&) {
      std::fputs(kMessage.c_str(), stderr);
      std::_Exit(kFailed);
    } catch (...) {
      kUsual();
    }
    kUsual();
  });
}

}  // namespace
}  // namespace reshard::cli

int main(int argc, char** argv) {
  using namespace reshard::cli;
  allow_many_files();
  fail_instead_of_aborting();
  // A file size limit should fail the write, so that there is a message and a clean-up.
  std::signal(SIGXFSZ, SIG_IGN);
  // Outlives the handlers below: mpirun ends every process when the first one leaves, so all must have printed by then.
  std::optional<Job> job;
  try {
    const int status = run(argc, argv, job);
    if (std::fflush(stdout) != 0) reshard::fail_with_errno("cannot write to standard output");
    return status;
  } catch (const reshard::InputError& error) {
    say(error.what());
    return kBadInput;
  } catch (const std::exception& error) {
    say(reshard::explain(error));
    job.reset();  // Waits for the process that removes the unfinished output.
    resume_interruption();
    return kFailed;
  }
}
