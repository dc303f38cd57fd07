#include "backends/checkpoints/stored_names.h"

#include "backends/checkpoints/hub_reader.h"
#include "backends/models/family.h"
#include "interface/support/fail.h"
#include "interface/support/text.h"

namespace reshard::checkpoints {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

bool has(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }

bool is_derived(std::string_view name) {
  return name.ends_with(".inv_freq") || name.ends_with("rotary_emb.cos_cached") ||
         name.ends_with("rotary_emb.sin_cached");
}

/// Removes each whole step `wrapper` from a dotted name.
void remove_step(std::string& name, std::string_view wrapper) {
  if (!has(name, wrapper)) return;
  std::string kept;
  for (std::string_view rest = name; !rest.empty();) {
    const std::size_t dot = rest.find('.');
    const std::string_view step = rest.substr(0, dot == std::string_view::npos ? dot : dot + 1);
    if (step != wrapper) kept += step;
    rest.remove_prefix(step.size());
  }
  name = std::move(kept);
}

/// Strips what torch.compile, FSDP, activation checkpointing, DDP, TRL's value head and PEFT put into a name.
/// Returns whether PEFT was among them.
bool unwrap(std::string& name) {
  for (const char* wrapper : {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
    remove_step(name, wrapper);
  }
  std::string_view rest = name;
  while (take_prefix(rest, "module.") || take_prefix(rest, "pretrained_model.")) {
  }
  const bool peft = take_prefix(rest, kPeftPrefix);
  name.erase(0, name.size() - rest.size());
  return peft;
}

HubForm form_of(const Config& config, const Contents& contents, const std::vector<StoredBuffer>& first,
                const OpenOptions& options) {
  Held held = Held::in_memory;
  if (!contents.is_state_dict) held = is_hub_format(contents.format) ? Held::in_files : Held::as_on_hub;
  std::vector<Tensor> tensors = contents.tensors;
  if (tensors.empty()) {
    for (const StoredBuffer& stored : first) {
      for (const Piece& piece : stored.buffer.pieces) tensors.push_back(piece.tensor);
    }
  }
  for (Tensor& tensor : tensors) unwrap(tensor.name);
  const bool is_own_model =
      options.keep == KeptForm::any || (options.keep == KeptForm::published && held == Held::in_files);
  return {config, tensors, {held, is_own_model ? std::span<const Tensor>(tensors) : options.like}};
}

}  // namespace

// PEFT names an adapter's tensors after its method, and after the adapter, which is "default" unless chosen.
bool is_adapter_tensor(std::string_view name) {
  return has(name, ".lora_") || has(name, ".modules_to_save.") || has(name, ".default.") || name.ends_with(".default");
}

StoredNames::StoredNames(const Config& config, const Contents& contents, const std::vector<StoredBuffer>& first,
                         const OpenOptions& options)
    : known_family_(find_family(config) != nullptr), form_(form_of(config, contents, first, options)) {}

bool StoredNames::apply(StoredBuffer& stored) const {
  Buffer& buffer = stored.buffer;
  if (is_derived(buffer.name)) return false;
  if (stored.refusal.empty()) {
    try {
      translate(buffer);
    } catch (const InputError& error) {
      stored.refusal = fmt::format("{}: {}: {}", stored.place.file->path().string(), buffer.name, error.what());
    }
  }
  if (!stored.refusal.empty()) {
    unwrap(buffer.name);
    buffer.name = form_.name_of(buffer.name);
  }
  return true;
}

void StoredNames::translate(Buffer& buffer) const {
  std::vector<Piece> pieces;
  for (Piece& piece : buffer.pieces) {
    std::string& name = piece.tensor.name;
    // Some architectures have adapters of their own, which are part of their hub checkpoints.
    if (unwrap(name) || known_family_) {
      if (is_adapter_tensor(name))
        fail("it belongs to a PEFT adapter, and only one that PEFT has saved by itself can be merged, with --lora");
      remove_step(name, "base_layer.");
    }
    const std::optional<View> view = form_.rearranged(piece.tensor);
    if (!view) {
      name = form_.name_of(std::move(name));
      pieces.push_back(std::move(piece));
      continue;
    }
    for (Piece& part : view->pieces_of(piece)) pieces.push_back(std::move(part));
  }
  buffer.pieces = std::move(pieces);
}

}  // namespace reshard::checkpoints
