// This gives a trainer's tensors the names and the form that they have on the Hugging Face hub.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_adapter_tensor(std::string_view name);

/// Turns the names that a model has inside a trainer into those of its checkpoint on the hub.
class HubNames {
 public:
  explicit HubNames(Config config);

  /// Renames the pieces of `stored`, and cuts stacked experts apart. What has no hub form, such as a LoRA
  /// matrix, becomes a refusal. Returns false for a buffer that the model derives anew, such as `inv_freq`.
  [[nodiscard]] bool apply(StoredBuffer& stored) const;

 private:
  /// Appends what `piece` is on the hub.
  void translate(Piece piece, std::vector<Piece>& pieces) const;
  void unstack(const Piece& stack, const std::string& layer, const std::vector<std::string>& names,
               std::vector<Piece>& pieces) const;

  Config config_;
  bool known_family_;
  /// For a layer's stacks and router in transformers 5, the first expert's names on the hub.
  std::map<std::string, std::vector<std::string>> naming_;
};

}  // namespace reshard::checkpoints
