#include "backends/checkpoints/other_weights.h"

#include <algorithm>
#include <array>
#include <deque>
#include <set>
#include <span>

#include <fmt/format.h>
#include <fnmatch.h>

#include "backends/checkpoints/common/tied_head.h"
#include "backends/checkpoints/compare/comparison.h"
#include "backends/checkpoints/formats.h"
#include "backends/checkpoints/hub_reader.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/checkpoints/safetensors/reader.h"
#include "backends/checkpoints/torch/zip.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxSearchedEntries = 100'000;
constexpr std::size_t kMaxListedCandidates = 8;

// A name that is missing from the next two lists causes a refusal, and never a wrong choice.
constexpr std::array kUnrelated{// Caches, and outputs that are being written.
                                ".*", "models--*", "*.partial-????????",
                                // The other forms and parts of a model on the hub.
                                "original", "onnx", "openvino", "metal", "*_Dense",
                                // The other parts of a trainer's save.
                                "critic", "ref", "extra", "optim", "optim[._]*", "optimizer*", "rng_state*"};
constexpr std::array kUnrelatedBesideWeights{"*.safetensors", "*.bin", "consolidated*"};
constexpr std::array kTorchFiles{"*.pt", "*.pth", "*.ckpt", "*.bin", "*.tar"};

bool matches(const fs::path& path, std::span<const char* const> patterns) {
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return ::fnmatch(pattern, path.filename().c_str(), 0) == 0; });
}

fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

/// Under DeepSpeed, transformers keeps the state of checkpoint-N in its global_stepN.
bool is_deepspeed_state(const fs::path& folder) {
  const auto step = numbers_in(folder.filename().string(), "global_step#");
  return step && step == numbers_in(folder.parent_path().filename().string(), "checkpoint-#");
}

/// Of a file that may hold tensors, unless reshard wrote it; otherwise 0.
std::uintmax_t foreign_tensor_bytes(const fs::path& file) {
  const bool counts =
      file.extension() == ".safetensors" ? !read_copied_digests(file) : matches(file, kTorchFiles) && is_zip_file(file);
  std::error_code error;
  const std::uintmax_t bytes =
      counts && !is_engine_shard_file(file.filename().string()) ? fs::file_size(file, error) : 0;
  return error ? 0 : bytes;
}

/// An optimizer's state and a scheduler's are saved in the same formats as weights.
bool has_trained_weights(const fs::path& folder, const Config& config) try {
  return read_trainer_files(folder, config).has_value();
} catch (const InputError&) {
  return true;
}

/// What to name in place of the folder.
fs::path file_of(const Checkpoint& chosen) {
  if (is_hub_format(chosen.format)) return choose_hub_file(chosen.folder);
  const auto owns = chosen.format == kEngineShardsFormat ? is_engine_shard_file : is_trainer_file;
  const std::vector<std::string> names = list_folder(chosen.folder);
  const auto name = std::ranges::find_if(names, owns);
  return name == names.end() ? chosen.folder : chosen.folder / *name;
}

/// Breadth first, through links, and each folder once.
class WeightSearch {
 public:
  WeightSearch(const Checkpoint& chosen, const SearchScope& scope) : chosen_(chosen), scope_(scope) {
    for (const Tensor& tensor : chosen.layout.tensors()) elements_ += element_count(tensor.shape);
    for (const fs::path& folder : scope.skipped) seen_.insert(real_path(folder));
    for (const fs::path& folder : scope.superseded) superseded_.insert(real_path(folder));
    if (scope.exports) exports_ = real_path(*scope.exports);
    seen_.erase(chosen_folder_);
  }

  std::vector<std::string> candidates() && {
    for (std::deque<fs::path> queue{scope_.root}; !queue.empty() && found_.size() < kMaxListedCandidates;
         queue.pop_front()) {
      const fs::path& folder = queue.front();
      const fs::path real = real_path(folder);
      const bool is_above = real != root_ && is_within(root_, real);
      if (is_above || !seen_.insert(real).second) continue;
      const std::vector<fs::directory_entry> entries = list(folder);
      if (examine(folder, real, entries) && !is_within(chosen_folder_, real)) continue;
      for (const fs::directory_entry& entry : entries) {
        std::error_code ignored;
        const fs::path name = entry.path().filename();
        if (entry.is_directory(ignored) && !is_trainer_file(name.string()) && !is_deepspeed_state(real / name)) {
          queue.push_back(entry);
        }
      }
    }
    return std::move(found_);
  }

 private:
  /// A folder that cannot be listed has nothing that we could have read.
  std::vector<fs::directory_entry> list(const fs::path& folder) {
    std::vector<fs::directory_entry> entries;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      if (!matches(*entry, kUnrelated) || is_trainer_file(entry->path().filename().string())) entries.push_back(*entry);
      if (++entries_ <= kMaxSearchedEntries) continue;
      fail("{} has more than {} files and folders, too many to search for later weights; name their folder, or else {}",
           scope_.root.string(), kMaxSearchedEntries, file_of(chosen_).string());
    }
    if (is_exhaustion(error)) fail_with(error, "cannot read the folder {}", folder.string());
    std::ranges::sort(entries);
    return entries;
  }

  /// Notes the folder if it is a candidate. Returns whether it is a save, whose subfolders are then its own parts.
  bool examine(const fs::path& folder, const fs::path& real, const std::vector<fs::directory_entry>& entries) {
    const auto find = [&](auto owns) -> std::optional<fs::path> {
      const auto file =
          std::ranges::find_if(entries, [&](const fs::path& path) { return owns(path.filename().string()); });
      return file == entries.end() ? std::nullopt : std::optional(file->path());
    };
    if (find([](std::string_view name) {
          return name == "adapter_config.json" || name.starts_with("adapter_model.");
        })) {
      if (scope_.counts_adapters) return note(folder.string() + " (a PEFT adapter, for --lora)");
      if (!find(is_hub_file)) return true;
    }
    const bool is_chosen = real == chosen_folder_;
    // To name the root again would not help, so a file of it stands for it.
    if (const auto file = find(is_trainer_file); file && !is_chosen && has_trained_weights(folder, chosen_.config)) {
      return note(real == root_ ? *file : folder);
    }
    if (superseded_.contains(real) || (exports_ && is_within(real, *exports_))) return false;

    std::uintmax_t bytes = 0;
    for (const fs::path& file : entries) {
      if (is_chosen && matches(file, kUnrelatedBesideWeights)) continue;
      bytes += foreign_tensor_bytes(file);
      // Less than four bits for each weight is something else than this model.
      if (2 * bytes > elements_) return note(find(is_hub_file) && real != root_ && !is_chosen ? folder : file);
    }
    return false;
  }

  bool note(std::string candidate) {
    found_.push_back(std::move(candidate));
    return true;
  }

  const Checkpoint& chosen_;
  const SearchScope& scope_;
  std::uintmax_t elements_ = 0;
  // With links resolved.
  fs::path root_ = real_path(scope_.root);
  fs::path chosen_folder_ = real_path(chosen_.folder);
  std::optional<fs::path> exports_;
  std::set<fs::path> superseded_;
  std::set<fs::path> seen_;

  std::size_t entries_ = 0;
  std::vector<std::string> found_;
};

}  // namespace

void require_no_other_weights(const Checkpoint& chosen, const SearchScope& scope) {
  const std::vector<std::string> others = WeightSearch(chosen, scope).candidates();
  if (others.empty()) return;
  fail(
      "the weights in {} may be those that the training started from, as there are others in {}; name the ones that "
      "you mean, or else {}",
      chosen.folder.string(), fmt::join(others, ", "), file_of(chosen).string());
}

void require_same_weights(const Checkpoint& chosen, const Checkpoint& copy) {
  const Both<StoredIndex> indices{StoredIndex(chosen), StoredIndex(copy)};
  for (const Tensor& theirs : copy.layout.tensors()) {
    const auto is_same = [&](const Tensor& ours) {
      if (ours.shape != theirs.shape) return false;
      TensorVerdict verdict;
      compare_tensors({indices[0].at(*indices[0].find(ours.name)), indices[1].at(*indices[1].find(theirs.name))}, {},
                      verdict);
      return verdict.agrees() || verdict.rounded;
    };
    // Saves differ in the buffers and the tied copies that they keep, and in the base model's prefix.
    const auto is_alias = [&](const Tensor& ours) {
      return (may_be_tied(ours.name) || ours.name.ends_with(theirs.name) || theirs.name.ends_with(ours.name)) &&
             is_same(ours);
    };
    const std::optional<int> ours = indices[0].find(theirs.name);
    if (ours ? is_same(chosen.layout.tensors()[*ours])
             : !theirs.name.ends_with("weight") || std::ranges::any_of(chosen.layout.tensors(), is_alias))
      continue;
    fail("they differ in {}", theirs.name);
  }
}

}  // namespace reshard::checkpoints
