#include "backends/checkpoints/hub_reader.h"

#include <algorithm>
#include <map>
#include <set>

#include "backends/checkpoints/safetensors/reader.h"
#include "backends/checkpoints/torch/archive.h"
#include "backends/checkpoints/torch/zip.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSafetensors = "model.safetensors";
constexpr const char* kBin = "pytorch_model.bin";
constexpr const char* kGatheredBin = "pytorch_model_fsdp.bin";  // accelerate's name for FSDP's full state dict.
constexpr const char* kIndexEnding = ".index.json";

using ReadFile = std::vector<StoredBuffer> (*)(const fs::path&);

std::vector<StoredBuffer> read_indexed(const fs::path& folder, const fs::path& index, ReadFile read_file) {
  const std::string text = read_text(index, kMaxSafetensorsHeaderBytes);
  auto unseen = within(index.string(), [&] {
    return reading_json([&] { return parse_json(text).at("weight_map").get<std::map<std::string, std::string>>(); });
  });
  std::erase_if(unseen, [](const auto& entry) { return is_extra_state(entry.first); });
  std::set<std::string> files;
  for (const auto& [tensor, file] : unseen) files.insert(file);
  allow_open_files(files.size(), folder);

  std::vector<StoredBuffer> tensors;
  for (const std::string& file : files) {
    for (StoredBuffer& tensor : read_file(file_within(folder, file, index))) {
      if (is_extra_state(tensor.buffer.name)) continue;
      const auto entry = unseen.find(tensor.buffer.name);
      if (entry == unseen.end() || entry->second != file) {
        fail("{} holds {}, which {} does not list there", (folder / file).string(), tensor.buffer.name, index.string());
      }
      unseen.erase(entry);
      tensors.push_back(std::move(tensor));
    }
  }
  if (!unseen.empty()) {
    fail("{} lists {} in {}, which does not hold it", index.string(), unseen.begin()->first, unseen.begin()->second);
  }
  return tensors;
}

bool is_part(std::string_view name, std::string_view whole) {
  return numbers_in(name, whole == kSafetensors ? "model-#-of-#.safetensors" : "pytorch_model-#-of-#.bin").has_value();
}

/// Whether `name` is the file `whole`, its index or one of its parts.
bool belongs_to(std::string_view name, const std::string& whole) {
  return name == whole || name == whole + kIndexEnding || is_part(name, whole);
}

}  // namespace

bool is_hub_file(std::string_view name) {
  return belongs_to(name, kSafetensors) || belongs_to(name, kBin) || name == kGatheredBin;
}

bool is_hub_format(std::string_view format) { return format == "safetensors" || format == "pytorch"; }

fs::path choose_hub_file(const fs::path& folder) {
  const std::vector<std::string> names = list_folder(folder);
  for (const std::string whole : {kSafetensors, kBin}) {
    if (std::ranges::none_of(names, [&](const std::string& name) { return belongs_to(name, whole); })) continue;
    fs::path index = folder / (whole + kIndexEnding);
    if (!is_present(folder / whole)) return index;
    // A save in one file removes the parts of an earlier one, but not their index. A save in parts removes nothing.
    if (is_present(index) &&
        std::ranges::any_of(names, [&](const std::string& name) { return is_part(name, whole); })) {
      fail("{} holds two saves; in place of the folder, name {} or {}", folder.string(), (folder / whole).string(),
           index.string());
    }
    return folder / whole;
  }
  // transformers' Trainer writes this beside its own, and only those have the hub's names for certain.
  return folder / kGatheredBin;
}

std::vector<fs::path> list_other_hub_files(const fs::path& folder) {
  std::set<fs::path> files;
  for (const std::string& name : list_folder(folder)) {
    if (!is_hub_file(name) || !is_zip_file(folder / name)) continue;
    files.insert(folder / (is_part(name, kBin) ? std::string(kBin) + kIndexEnding : name));
  }
  files.erase(choose_hub_file(folder));
  return {files.begin(), files.end()};
}

Contents read_hub_file(const fs::path& path) {
  const std::string name = path.filename().string();
  if (is_part(name, kSafetensors) || is_part(name, kBin)) {
    fail("{} has only a part of a model; name its folder or its index", path.string());
  }
  const bool is_safetensors = name.starts_with(kSafetensors);
  const ReadFile read_file = is_safetensors ? read_safetensors_file : read_state_dict;
  return {is_safetensors ? "safetensors" : "pytorch", 1,
          [=](int) {
            return name.ends_with(kIndexEnding) ? read_indexed(path.parent_path(), path, read_file) : read_file(path);
          },
          name == kGatheredBin};
}

}  // namespace reshard::checkpoints
