#include "backends/checkpoints/peft/lora_adapter.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/checkpoints/common/tied_head.h"
#include "backends/checkpoints/peft/lora_settings.h"
#include "backends/checkpoints/safetensors/reader.h"
#include "backends/checkpoints/torch/archive.h"
#include "backends/models/hub/hub_form.h"
#include "backends/models/model.h"
#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/lora.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

/// A module's two factors, as PEFT has them: its change is up @ down, or the transpose of that.
struct FactorPair {
  std::optional<StoredBuffer> down;
  std::optional<StoredBuffer> up;
  bool is_embedding = false;
};

struct FactorEnding {
  std::string_view text;
  std::optional<StoredBuffer> FactorPair::*factor;
  bool is_embedding;
};

constexpr std::array<FactorEnding, 4> kFactorEndings{{{".lora_A.weight", &FactorPair::down, false},
                                                      {".lora_B.weight", &FactorPair::up, false},
                                                      {".lora_embedding_A", &FactorPair::down, true},
                                                      {".lora_embedding_B", &FactorPair::up, true}}};

std::vector<StoredBuffer> read_adapter_tensors(const std::filesystem::path& folder) {
  if (is_present(folder / "adapter_model.safetensors"))
    return read_safetensors_file(folder / "adapter_model.safetensors");
  if (is_present(folder / "adapter_model.bin")) return read_state_dict(folder / "adapter_model.bin");
  fail("{} has neither adapter_model.safetensors nor adapter_model.bin", folder.string());
}

/// Without the steps that PEFT's wrappers add.
std::string name_in_model(std::string name) {
  constexpr std::string_view kPrefix = "base_model.model.";
  constexpr std::string_view kStep = ".base_layer";
  if (name.starts_with(kPrefix)) name.erase(0, kPrefix.size());
  if (const std::size_t at = name.rfind(".base_layer."); at != std::string::npos) name.erase(at, kStep.size());
  return name;
}

const Shape& logical_shape(const StoredBuffer& stored) { return stored.buffer.pieces.front().tensor.shape; }

StoredBuffer presented_as(StoredBuffer stored, const std::string& name, bool transposed = false) {
  for (Piece& piece : stored.buffer.pieces) {
    piece.tensor.name = name;
    if (!transposed) continue;
    if (piece.strides.empty()) piece.strides = row_major(shape_of(piece.box));
    std::ranges::reverse(piece.tensor.shape);
    std::ranges::reverse(piece.box);
    std::ranges::reverse(piece.strides);
  }
  return stored;
}

/// B, A and the scale, for the hub's tensor `weight`.
std::vector<StoredBuffer> factors_of(const std::string& module, const std::string& weight, const FactorPair& pair,
                                     const LoraSettings& settings) {
  if (!pair.down || !pair.up) fail("{} has no lora_{}", module, pair.down ? "B" : "A");
  const auto rank = static_cast<std::int64_t>(settings.rank.of(module));
  const Shape& down = logical_shape(*pair.down);
  const Shape& up = logical_shape(*pair.up);
  if (down.size() != 2 || up.size() != 2 || down[0] != rank || up[1] != rank) {
    fail("the factors of {} have the shapes {} and {}, and are not matrices of rank {}, as adapter_config.json says",
         module, to_string(up), to_string(down), rank);
  }
  const bool transposed = pair.is_embedding || settings.transposed;
  const double scale = settings.alpha.of(module) / (settings.stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  const auto name = [&](std::string_view suffix) { return fmt::format("{}{}", weight, suffix); };
  return {presented_as(transposed ? *pair.down : *pair.up, name(lora::kB), transposed),
          presented_as(transposed ? *pair.up : *pair.down, name(lora::kA), transposed),
          {Buffer::holding({name(lora::kScale), {}}, {}, DType::f32), {settings.file, 0, static_cast<float>(scale)}}};
}

}  // namespace

LoraAdapter::LoraAdapter(const std::filesystem::path& folder, const Config& model) : folder_(folder) {
  const LoraSettings settings = read_lora_settings(folder / "adapter_config.json");
  std::vector<StoredBuffer> tensors = read_adapter_tensors(folder);
  within(folder.string(), [&] {
    std::map<std::string, FactorPair> pairs;
    std::map<std::string, StoredBuffer> replacements;
    for (StoredBuffer& stored : tensors) {
      if (!stored.refusal.empty()) fail("{}", stored.refusal);
      const std::string name = name_in_model(stored.buffer.name);
      if (stored.buffer.pieces.empty() || !is_castable(stored.buffer.dtype)) {
        fail("{} is no tensor of F32, BF16 or F16", stored.buffer.name);
      }
      const auto* ending =
          std::ranges::find_if(kFactorEndings, [&](const FactorEnding& one) { return name.ends_with(one.text); });
      if (ending != kFactorEndings.end()) {
        FactorPair& pair = pairs[name.substr(0, name.size() - ending->text.size())];
        pair.is_embedding = ending->is_embedding;
        pair.*ending->factor = std::move(stored);
      } else if (name.find(".lora_") != std::string::npos) {
        fail("{} is no part of plain LoRA", stored.buffer.name);
      } else {
        replacements.insert_or_assign(name, std::move(stored));
      }
    }
    if (pairs.empty()) fail("it has no LoRA factors");

    // PEFT saves the names that the model has in memory. Only a replacement's shape can show another form.
    std::vector<Tensor> changed;
    changed.reserve(pairs.size() + replacements.size());
    for (const auto& [module, pair] : pairs) changed.push_back({module + ".weight", {}});
    for (const auto& [name, stored] : replacements) changed.push_back({name, logical_shape(stored)});
    const HubForm form(model, changed, {Held::in_files});
    for (auto& [name, stored] : replacements) {
      const Tensor tensor{name, logical_shape(stored)};
      if (within(name, [&] { return form.rearranged(tensor); })) fail("{} has another form on the hub", name);
      Change& change = changes_[form.name_of(name)];
      change.expected.push_back(tensor.shape);
      change.replacement = presented_as(std::move(stored), form.name_of(name));
    }
    for (const auto& [module, pair] : pairs) {
      const std::string weight = form.name_of(module + ".weight");
      Change& change = changes_[weight];
      change.factors = factors_of(module, weight, pair, settings);
      change.expected.push_back({logical_shape(change.factors[0])[0], logical_shape(change.factors[1])[1]});
    }
    for (const auto& [name, change] : changes_) {
      if (may_be_tied(name) && ties_head(model)) {
        fail("it changes {}, but the head is tied to the embedding, so one tensor would have to hold two", name);
      }
    }
  });
}

void LoraAdapter::visit(Buffer& buffer) {
  std::erase_if(buffer.pieces, [&](const Piece& piece) {
    const auto change = changes_.find(piece.tensor.name);
    if (change == changes_.end()) return false;
    change->second.found = piece.tensor.shape;
    return change->second.replacement.has_value();
  });
}

std::vector<StoredBuffer> LoraAdapter::buffers(const std::set<std::string>& excluded) const {
  std::vector<StoredBuffer> buffers;
  for (const auto& [name, change] : changes_) {
    if (excluded.contains(name)) continue;
    if (!change.found) fail("{} is for another model: this one has no {}", folder_.string(), name);
    for (const Shape& expected : change.expected) {
      if (expected == *change.found) continue;
      fail("{} is for another model: it takes {} to have shape {}, and that has {}", folder_.string(), name,
           to_string(expected), to_string(*change.found));
    }
    if (change.replacement) buffers.push_back(*change.replacement);
    buffers.insert(buffers.end(), change.factors.begin(), change.factors.end());
  }
  return buffers;
}

std::set<std::string> LoraAdapter::factors() const {
  std::set<std::string> names;
  for (const auto& [name, change] : changes_) {
    for (const StoredBuffer& factor : change.factors) names.insert(factor.buffer.pieces.front().tensor.name);
  }
  return names;
}

}  // namespace reshard::checkpoints
