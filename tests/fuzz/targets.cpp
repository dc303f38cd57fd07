#include "fuzz/targets.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <random>

#include <reshard/spec.h>

#include "api/stored_model.h"
#include "backends/checkpoints/torch/zip.h"
#include "fuzz/conversation.h"
#include "interface/support/json.h"
#include "resharder/transforms/transform_plan.h"
#include "support/scratch.h"
#include "tests/backends/checkpoints/torch_writer.h"

namespace reshard::test {
namespace {

/// One file of one of the test checkpoints. A fuzzer's input takes its place, so it reaches a parser and
/// everything that trusts the parser's results.
struct TargetSpec {
  std::string_view name;
  std::string_view checkpoint;
  std::string_view file;
  bool pickle_only = false;    ///< The input is just the pickle in that archive, so that its length is free to change.
  std::string_view seed = {};  ///< For a file that the checkpoint lacks.
};

constexpr std::array kTargets{
    TargetSpec{"safetensors", "odd--safetensors", "model.safetensors"},
    TargetSpec{"index", "mixtral--bin-indexed", "pytorch_model.bin.index.json"},
    TargetSpec{"zip", "odd--bin", "pytorch_model.bin"},
    TargetSpec{"pickle", "odd--bin-protocol5", "pytorch_model.bin", true},
    TargetSpec{"dtensor", "toy--torch210-fsdp2-s2-tp2", "model_world_size_4_rank_1.pt", true},
    TargetSpec{"sharded-tensor", "toy--torch26-fsdp1-s4", "model_world_size_4_rank_1.pt", true},
    TargetSpec{"dcp", "toy--torch210-dcp-s2-tp2", ".metadata"},
    TargetSpec{"megatron", "mixtral--megatron015-grouped-tp2-ep2", "mp_rank_00_000/model_optim_rng.pt", true},
    TargetSpec{"megatron-dist", "mixtral--megatron015-dist", ".metadata"},
    TargetSpec{"megatron-yaml", "mixtral--megatron-dist-singleton-ep2", "model/dist_ckpt/run_config.yaml", false,
               "model:\n  num_layers: 2\n  transformer:\n    rotary_interleaved: false # A note.\nseed: 1\n"},
    TargetSpec{"layout", "mixtral--vllm-tp2", "reshard.json"},
    TargetSpec{"config", "mixtral--megatron015-grouped-tp2-ep2", "config.json"},
};

TargetSpec find_target(std::string_view name) {
  const auto* found = std::ranges::find(kTargets, name, &TargetSpec::name);
  if (found == kTargets.end()) fail("there is no fuzz target '{}'", name);
  return *found;
}

std::vector<Record> read_records(const std::filesystem::path& path) {
  const InputFile file(path);
  const checkpoints::Zip zip(file, {0, file.size()});
  std::vector<Record> records;
  for (std::string name = "data.pkl"; zip.has(name); name = fmt::format("data/{}", records.size() - 1)) {
    const Interval bytes = zip.locate(name);
    records.push_back({name, file.read(bytes.begin, bytes.size())});
  }
  return records;
}

void use(const StoredModel& model) {
  for (int rank = 0; rank < model.layout().ranks(); ++rank) {
    const auto source = model.checkpoint().source(rank);
    const std::vector<Buffer> buffers = model.layout().buffers(rank);
    for (std::size_t index = 0; index < buffers.size(); ++index) {
      std::array<std::byte, 1> last{};
      // To read all of a record would check its CRC, which opening does not.
      if (buffers[index].bytes() > 1) source->read(index, buffers[index].bytes() - 1, last);
    }
  }
  static_cast<void>(Layout::from_json(model.target_layout(LayoutSpec("hf"), std::nullopt).to_json()));
  static_cast<void>(Config(model.checkpoint().config.text_for(DType::f16), "the config written"));
}

/// A copy of a target's checkpoint.
class CheckpointCopy final : public FuzzTarget {
 public:
  explicit CheckpointCopy(const TargetSpec& target);

  [[nodiscard]] const std::string& seed() const override { return seed_; }

  /// Opens the checkpoint with `input` in place, and reads the end of each buffer. False if it is refused with
  /// an InputError. Any other error is a fault, and so is one that comes after it was accepted.
  [[nodiscard]] bool accepts(std::string_view input) override;

 private:
  TargetSpec target_;
  Scratch scratch_;
  std::filesystem::path folder_;
  std::string seed_;
  std::vector<Record> records_;  ///< With `pickle_only`: the pickle, then the storages.
};

CheckpointCopy::CheckpointCopy(const TargetSpec& target)
    : target_(target), folder_(scratch_.copy(fmt::format("checkpoints/{}", target_.checkpoint))) {
  if (!target_.seed.empty()) write_bytes(folder_ / target_.file, target_.seed);
  if (target_.pickle_only) records_ = read_records(folder_ / target_.file);
  seed_ = target_.pickle_only ? records_.front().bytes : read_bytes(folder_ / target_.file);
}

bool CheckpointCopy::accepts(std::string_view input) {
  const std::filesystem::path path = folder_ / target_.file;
  std::filesystem::remove(path);
  if (target_.pickle_only) {
    records_.front().bytes = input;
    append_zip(path, records_);
  } else {
    write_bytes(path, input);
  }

  std::optional<StoredModel> model;
  try {
    model.emplace(folder_);
  } catch (const InputError&) {
    return false;
  }
  use(*model);
  return true;
}

/// A file for RESHARD_FAMILIES, and a test model that is given its `model_type`.
struct FamilySpec {
  std::string_view name;
  const char* file;
  const char* model;
  const char* model_type;
};

constexpr std::array kFamilyTargets{
    FamilySpec{"family", "families/version-2.json", "mixtral", "ours"},
    FamilySpec{"family-version-1", "families/version-1.json", "llama", "seed_oss"},
};

class FamilyFile final : public FuzzTarget {
 public:
  explicit FamilyFile(const FamilySpec& target) : seed_(read_bytes(data(target.file))) {
    Json config = parse_json(read_bytes(data(fmt::format("models/{}/config.json", target.model))));
    config.update({{"model_type", target.model_type}, {"num_hidden_layers", 1}});
    write_bytes(scratch_ / "config.json", config.dump());
  }

  [[nodiscard]] const std::string& seed() const override { return seed_; }

  /// False if every spec is refused with an InputError. Any other error is a fault.
  [[nodiscard]] bool accepts(std::string_view input) override {
    write_bytes(scratch_ / "family.json", input);
    setenv("RESHARD_FAMILIES", (scratch_ / "family.json").c_str(), 1);
    bool accepted = false;
    const std::exception_ptr fault = failure_of([&] {
      for (const char* spec : {"fsdp1:shard=2,experts=stacked", "fsdp2:tp=2,experts=stacked", "megatron:tp=2",
                               "vllm:tp=2", "sglang:tp=2"}) {
        try {
          static_cast<void>(make_layout(spec, scratch_.path()).to_json());
          accepted = true;
        } catch (const InputError&) {
          continue;
        }
      }
    });
    unsetenv("RESHARD_FAMILIES");
    if (fault) std::rethrow_exception(fault);
    return accepted;
  }

 private:
  Scratch scratch_;
  std::string seed_;
};

constexpr std::string_view kLayoutTarget = "layout-2";

/// A layout with interleaves and addends, which no checkpoint of the tests has in its reshard.json.
class StoredLayout final : public FuzzTarget {
 public:
  [[nodiscard]] const std::string& seed() const override { return seed_; }

  [[nodiscard]] bool accepts(std::string_view input) override {
    std::optional<Layout> layout;
    try {
      layout = Layout::from_json(input);
      prove_complete(TensorIndex(transformed_layout(*layout, *layout)));
    } catch (const InputError&) {
      return false;
    }
    if (Layout::from_json(layout->to_json()) != *layout) fail<SystemError>("the layout is not written as it was read");
    return true;
  }

 private:
  std::string seed_ = read_bytes(data("layouts/version-2.json"));
};

}  // namespace

std::vector<std::string_view> fuzz_targets() {
  std::vector<std::string_view> names = conversation_targets();
  for (const TargetSpec& target : kTargets) names.push_back(target.name);
  for (const FamilySpec& target : kFamilyTargets) names.push_back(target.name);
  names.push_back(kLayoutTarget);
  return names;
}

std::unique_ptr<FuzzTarget> fuzz_target(std::string_view target) {
  if (std::unique_ptr<FuzzTarget> conversation = conversation_for(target)) return conversation;
  for (const FamilySpec& family : kFamilyTargets) {
    if (family.name == target) return std::make_unique<FamilyFile>(family);
  }
  if (target == kLayoutTarget) return std::make_unique<StoredLayout>();
  return std::make_unique<CheckpointCopy>(find_target(target));
}

std::string with_extreme_number(std::string input, std::uint32_t seed) {
  constexpr std::string_view kDigits = "0123456789";
  constexpr std::array kPowers{0, 1, 2, 12, 16, 20, 24, 28, 31, 32, 47, 48, 62, 63};
  std::minstd_rand random(seed);
  const bool pickle = input.starts_with('\x80');
  // In a pickle, K and one byte are a small integer.
  const std::size_t at = input.find_first_of(pickle ? "K" : kDigits, random() % (input.size() + 1));
  if (at == std::string::npos) return input;
  std::uint64_t bits = std::uint64_t{1} << kPowers[random() % kPowers.size()];
  bits -= random() % 2;
  const auto value = static_cast<std::int64_t>(random() % 4 == 0 ? ~bits : bits);
  if (pickle) return input.replace(at, 2, py::integer(value));
  return input.replace(at, input.find_first_not_of(kDigits, at) - at, std::to_string(value));
}

}  // namespace reshard::test
