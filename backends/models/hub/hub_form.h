// This gives the tensors of any architecture of transformers the names and the form that they have on the hub.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "backends/models/config.h"
#include "interface/layout/view.h"

namespace reshard {

/// Where tensors come from, which says what form to expect.
enum class Held : std::uint8_t {
  in_memory,  ///< A live model, or its state dict in a trainer's checkpoint.
  in_files,   ///< What save_pretrained may have written.
  as_on_hub,  ///< A reader that gives the hub's names itself.
};

struct HubFormOptions {
  Held held = Held::in_memory;
  /// The tensors of a model to follow, where two forms are published or the architecture is not known.
  std::span<const Tensor> like = {};
  std::string_view data = {};  ///< What `describe` in hub_rules.py returns, in place of the built-in data.
};

/// A HubForm undoes what transformers does to a checkpoint as it loads it. Tensors that have the hub's form keep it.
class HubForm {
 public:
  /// `held` are the model's tensors, or those of some of its layers, with no wrapper's prefix. They show which form
  /// it is in.
  HubForm(const Config& config, std::span<const Tensor> held, const HubFormOptions& options = {});

  /// How a tensor is made of the hub's. Nullopt if it is one of those, under name_of().
  /// Throws InputError, which does not name the tensor, if it has no sure form on the hub.
  [[nodiscard]] std::optional<View> rearranged(const Tensor& held) const;

  [[nodiscard]] std::string name_of(std::string held) const;

 private:
  class Rules;

  std::shared_ptr<const Rules> rules_;
};

}  // namespace reshard
