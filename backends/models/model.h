// A Model lists the tensors that a config and its family call for.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include <reshard/layout.h>

#include "backends/models/config.h"
#include "backends/models/families.h"
#include "backends/models/role.h"

namespace reshard {

struct Weight {
  Tensor tensor;
  Slot slot;
  DType dtype = DType::bf16;  ///< What a layout made from the model holds it in.
};

/// The sizes that decide how a model can be cut. Those of parts that it lacks are 0.
struct Dimensions {
  std::int64_t layers = 0;
  std::int64_t mtp_layers = 0;  ///< For multi-token prediction. They are numbered on from `layers`.
  std::int64_t vocabulary = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;  ///< 0 under latent attention.
  std::int64_t experts = 0;
  bool tied_head = false;
};

/// The family that `config` names, or null if it is none of ours.
[[nodiscard]] const Family* find_family(const Config& config);

/// The same, but null for a classifier or a bare backbone, which has the family's model_type but not its tensors.
[[nodiscard]] const Family* find_language_model(const Config& config);

/// Whether the config, or else its family, says that the head is the embedding.
[[nodiscard]] bool ties_head(const Config& config);

/// The logical tensors of a model of a known family. A tied head is not one of them.
class Model {
 public:
  /// The weights get the config's type, or bf16 if it has none. Throws InputError for an unknown family.
  /// A config does not tell whether MTP layers were kept, so it has `mtp_layers` of them, if its family has any.
  explicit Model(const Config& config, std::int64_t mtp_layers = 0);

  /// Sets every weight's type, but for a router's bias: trainers and engines all keep that in fp32.
  /// f8_e4m3 means block FP8, for the weights that it is for; the others get bf16, unless they have fp16.
  void set_dtype(DType dtype);
  /// Gives each weight the type that `layout` holds it in, with the same exception; or `only` that type.
  void adopt_types(const Layout& layout, std::optional<DType> only = {});

  [[nodiscard]] const Family& family() const { return *family_; }
  [[nodiscard]] const Dimensions& dimensions() const { return dimensions_; }

  /// The embedding, each layer's weights, the final norm, and the head.
  [[nodiscard]] std::span<const Weight> weights() const { return weights_; }
  [[nodiscard]] std::span<const Weight> weights_of_layer(int layer) const;

  /// Null if the model has no such tensor. For a tied head, the embedding.
  [[nodiscard]] const Weight* find(Slot slot) const;
  /// The same, for a tensor that must be there.
  [[nodiscard]] const Weight& at(const Slot& slot) const;

 private:
  const Family* family_;
  Dimensions dimensions_;
  std::vector<Weight> weights_;
  std::vector<std::size_t> layer_starts_;
  std::map<Slot, std::size_t> places_;
};

/// The type for one buffer that holds all of `weights` without loss. Throws InputError if there is none.
[[nodiscard]] DType common_dtype(std::span<const Weight* const> weights);

[[nodiscard]] std::vector<Tensor> tensors_of(std::span<const Weight* const> weights);

}  // namespace reshard
