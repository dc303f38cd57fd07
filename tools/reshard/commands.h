#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <reshard/connection.h>

#include "tools/offline/base_model.h"
#include "tools/offline/inspect.h"
#include "tools/offline/output.h"
#include "tools/offline/verify.h"

// Here are each command's arguments, and the function that runs it. Failures are thrown.

namespace reshard::cli {

enum ExitStatus : int { kDone = 0, kDifferent = 1, kBadInput = 2, kFailed = 3 };

struct ModelArguments {
  std::filesystem::path folder;
  checkpoints::OpenOptions open;
};

struct ConvertArguments {
  ModelArguments model;
  std::string to;
  Destination destination;
  std::optional<DType> dtype;
  bool power_of_two_scales = false;
  std::optional<std::filesystem::path> like;
  Dropped dropped = Dropped::refuse;
};

void run_convert(const ConvertArguments& arguments);

enum class Placement { colocated, separate };

/// "cpu", "cuda" or "cuda:N"
struct DeviceChoice {
  bool is_gpu = false;
  std::optional<int> ordinal = {};  ///< Without one, a machine's processes take its GPUs in turn.
};

/// What sync and bench share.
struct LiveArguments {
  std::string from;
  std::string to;
  std::optional<DType> dtype;
  Delivery delivery = Delivery::shards;
  Placement placement = Placement::colocated;
  DeviceChoice device;
  Options options;
  int updates = 1;
  bool floor = false;
  bool json = false;
};

struct SyncArguments {
  ModelArguments model;
  LiveArguments live;
  Destination destination;  ///< Nothing is written if it has no folder.
};

void run_sync(const SyncArguments& arguments, const ProcessGroup& group);

struct BenchArguments {
  std::filesystem::path config;
  LiveArguments live;
  std::optional<DType> master_dtype;
  double changed = 0;  ///< The share of the weights that differ from one update to the next.
};

void run_bench(const BenchArguments& arguments, const ProcessGroup& group);

struct PlanArguments {
  std::filesystem::path config;
  std::string from;
  std::string to;
  std::optional<DType> dtype;
  Placement placement = Placement::colocated;
  std::optional<int> gpus_per_host;
  std::optional<double> link_rate;          ///< In bytes a second.
  std::optional<int> target_gpus_per_host;  ///< These two are for a separate target whose hosts differ.
  std::optional<double> target_link_rate;
  std::optional<int> rank;
  std::optional<std::filesystem::path> html;
  bool json = false;
};

void run_plan(const PlanArguments& arguments);

struct InspectArguments {
  ModelArguments model;
  InspectOptions options;
  bool json = false;
};

void run_inspect(const InspectArguments& arguments);

struct VerifyArguments {
  Both<std::filesystem::path> folders;
  checkpoints::OpenOptions open;
  Tolerance tolerance;
  bool json = false;
};

[[nodiscard]] ExitStatus run_verify(const VerifyArguments& arguments);

void run_doctor(bool json);

}  // namespace reshard::cli
