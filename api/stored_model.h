#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "api/layout_spec.h"
#include "backends/checkpoints/checkpoint.h"

namespace reshard {

/// A StoredModel is a checkpoint that holds a whole model: its shards tile every tensor and, if its family is known,
/// it has every tensor that its config calls for, in the right shape.
class StoredModel {
 public:
  /// Throws InputError otherwise.
  explicit StoredModel(const std::filesystem::path& folder, const checkpoints::OpenOptions& options = {});
  /// `inputs` are the folders that it was read from; errors name the first.
  /// A tower's tensors may be missing if they were excluded, or are `left_out` by the user's choice.
  StoredModel(checkpoints::Checkpoint checkpoint, std::vector<std::filesystem::path> inputs,
              std::set<std::string> left_out = {});

  [[nodiscard]] const checkpoints::Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const std::vector<std::filesystem::path>& inputs() const { return inputs_; }
  [[nodiscard]] const Layout& layout() const { return checkpoint_.layout; }
  [[nodiscard]] std::vector<std::unique_ptr<ShardSource>> sources() const;

  [[nodiscard]] bool is_of_known_family() const { return model_.has_value(); }
  /// Its config says so, and its tensors bear that out.
  [[nodiscard]] bool is_quantized() const;
  /// The tensors that the config does not call for, such as a value head. None, if the family is unknown.
  [[nodiscard]] std::vector<std::string> unexpected() const;

  /// How a trainer would hold these weights, in their stored types.
  [[nodiscard]] Layout source_layout(const LayoutSpec& spec) const;

  /// Without `dtype`, hf keeps the stored types and an engine gets the config's. With it, all floating-point
  /// tensors are cast, but for those in fp32 that transformers or an engine keeps so.
  /// Only hf works for an unknown family.
  /// f8_e4m3 means block FP8. What is stored in that stays so, unless `dtype` is another.
  [[nodiscard]] Layout target_layout(const LayoutSpec& spec, std::optional<DType> dtype,
                                     Delivery delivery = Delivery::shards) const;

  /// What `spec` is to cut. Throws InputError for an unknown family.
  [[nodiscard]] Model model(const LayoutSpec& spec) const;

 private:
  [[nodiscard]] Layout hub_layout(std::optional<DType> dtype, Delivery delivery) const;
  /// Of a known family, with its MTP layers: the names of the tensors that block FP8 is for.
  [[nodiscard]] std::unordered_set<std::string> quantizable() const;

  checkpoints::Checkpoint checkpoint_;
  std::vector<std::filesystem::path> inputs_;
  std::optional<Model> model_;  ///< With the MTP layers that are stored.
};

/// The list that a Connection takes.
template <class Endpoint>
[[nodiscard]] std::vector<Endpoint*> pointers_to(const std::vector<std::unique_ptr<Endpoint>>& owned) {
  std::vector<Endpoint*> pointers;
  pointers.reserve(owned.size());
  for (const std::unique_ptr<Endpoint>& endpoint : owned) pointers.push_back(endpoint.get());
  return pointers;
}

}  // namespace reshard
