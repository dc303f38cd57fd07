#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"

namespace reshard::checkpoints {

/// A LoraAdapter is what PEFT's `save_pretrained` wrote for LoRA: factors for some of a model's matrices, and tensors
/// that replace others.
class LoraAdapter {
 public:
  /// Throws InputError if it is damaged, or is more than a sum of two matrices can stand for.
  LoraAdapter(const std::filesystem::path& folder, const Config& model);

  /// Shows it each buffer of the model, from which it takes the pieces that it replaces.
  void visit(Buffer& buffer);

  /// After that: the replacements, and the factors as interface/lora.h names them, but none for what is `excluded`.
  /// Throws InputError, naming the tensor, if the adapter is for another model.
  [[nodiscard]] std::vector<StoredBuffer> buffers(const std::set<std::string>& excluded) const;
  /// The names of those factors and their scales.
  [[nodiscard]] std::set<std::string> factors() const;

 private:
  /// What becomes of one of the model's tensors.
  struct Change {
    std::optional<StoredBuffer> replacement;
    std::vector<StoredBuffer> factors;
    std::vector<Shape> expected;  ///< By each of those two.
    std::optional<Shape> found;
  };

  std::filesystem::path folder_;
  std::map<std::string, Change> changes_;
};

}  // namespace reshard::checkpoints
