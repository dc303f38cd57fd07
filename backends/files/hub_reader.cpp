#include "backends/files/hub_reader.h"

#include <map>
#include <set>

#include "backends/files/safetensors_reader.h"
#include "backends/files/torch/archive.h"
#include "backends/files/torch/state_dict.h"
#include "interface/json.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBin = "pytorch_model.bin";
constexpr const char* kGatheredBin = "pytorch_model_fsdp.bin";  // accelerate's name for FSDP's full state dict.
constexpr const char* kIndexEnding = ".index.json";

using ReadFile = std::vector<StoredBuffer> (*)(const fs::path&);

std::vector<StoredBuffer> read_indexed(const fs::path& folder, const fs::path& index, ReadFile read_file) {
  const std::string text = InputFile(index).read_all(kMaxSafetensorsHeaderBytes);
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

Contents read_folder(std::string format, const fs::path& folder, const std::string& name, ReadFile read_file) {
  return {std::move(format), 1, [=](int) {
            // transformers prefers the single file too.
            if (is_present(folder / name)) return read_file(folder / name);
            return read_indexed(folder, folder / (name + kIndexEnding), read_file);
          }};
}

}  // namespace

bool is_safetensors_file(std::string_view name) {
  return name == "model.safetensors" || name == "model.safetensors.index.json" ||
         numbers_in(name, "model-#-of-#.safetensors");
}

bool is_bin_file(std::string_view name) {
  return name == kBin || name == kGatheredBin || name == "pytorch_model.bin.index.json" ||
         numbers_in(name, "pytorch_model-#-of-#.bin");
}

Contents read_safetensors(const fs::path& folder) {
  return read_folder("safetensors", folder, "model.safetensors", read_safetensors_file);
}

Contents read_bin(const fs::path& folder) {
  // transformers' Trainer writes both, and only its own has the hub's names for certain.
  const bool gathered = is_present(folder / kGatheredBin) && !is_present(folder / kBin) &&
                        !is_present(folder / (std::string(kBin) + kIndexEnding));
  return read_folder("pytorch", folder, gathered ? kGatheredBin : kBin, read_state_dict);
}

}  // namespace reshard::files
