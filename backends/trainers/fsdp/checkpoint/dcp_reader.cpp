#include <algorithm>
#include <map>
#include <span>

#include <fmt/format.h>

#include "backends/trainers/fsdp/checkpoint/readers.h"
#include "interface/layout/geometry.h"

namespace reshard::checkpoints {
namespace {

/// The keys that lead to the dict that an entry is in, such as "app.model".
std::string dict_of(const Dcp::Entry& entry) {
  return fmt::format("{}", fmt::join(entry.path.begin(), entry.path.end() - 1, "."));
}

bool is_usual_name_for_model(std::string_view dict) {
  const std::string_view last = dict.substr(dict.rfind('.') + 1);
  return last.empty() || last == "model" || last == "module" || last == "state_dict" || last == "model_state_dict";
}

/// What each entry is called as a tensor of the model; empty for step counters, random states and the like.
/// Weights in another dict than the model's keep their full keys, so that nothing is dropped unseen.
std::vector<std::string> tensor_names(std::span<const Dcp::Entry> entries) {
  std::map<std::string, bool> has_weights;
  for (const Dcp::Entry& entry : entries) {
    if (entry.is_tensor) has_weights[dict_of(entry)] |= entry.key.ends_with("weight") || entry.key.ends_with("bias");
  }
  std::vector<std::string> dicts;
  for (const auto& [dict, has] : has_weights) {
    if (has) dicts.push_back(dict);
  }
  if (dicts.size() > 1) std::erase_if(dicts, std::not_fn(is_usual_name_for_model));

  std::vector<std::string> names;
  for (const Dcp::Entry& entry : entries) {
    const std::string dict = dict_of(entry);
    const bool in_model = dicts.size() == 1 && dicts.front() == dict;
    names.push_back(!entry.is_tensor || !has_weights[dict] ? "" : in_model ? entry.path.back() : entry.key);
  }
  return names;
}

}  // namespace

std::optional<Contents> read_fsdp_dcp(const std::shared_ptr<const Dcp>& dcp) {
  const std::vector<std::string> names = tensor_names(dcp->entries());
  const std::vector<int> files = dcp->files_with([&](std::size_t entry) { return !names[entry].empty(); });
  if (files.empty()) return std::nullopt;

  const auto read = [dcp, names, files](int rank) {
    std::vector<StoredBuffer> buffers;
    const auto file = std::make_shared<const InputFile>(dcp->path(files[rank]));
    for (const Dcp::Chunk& chunk : dcp->chunks(files[rank])) {
      if (names[chunk.entry].empty()) continue;
      const Tensor tensor{names[chunk.entry], dcp->entries()[chunk.entry].shape};
      buffers.push_back(dcp->tensor(file, chunk).holding(tensor, chunk.box));
    }
    // A tensor without elements has no chunks.
    for (std::size_t number = 0; rank == 0 && number < names.size(); ++number) {
      const Dcp::Entry& entry = dcp->entries()[number];
      if (names[number].empty() || element_count(entry.shape) > 0) continue;
      buffers.push_back({Buffer::holding({names[number], entry.shape}, whole(entry.shape), entry.dtype), {file, 0}});
    }
    return buffers;
  };
  Contents contents{"dcp", static_cast<int>(files.size()), read, true};
  for (std::size_t number = 0; number < names.size(); ++number) {
    if (!names[number].empty()) contents.tensors.push_back({names[number], dcp->entries()[number].shape});
  }
  return contents;
}

}  // namespace reshard::checkpoints
