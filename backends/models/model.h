// A Model lists the tensors that a config and its family call for.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/layout.h>

#include "backends/models/config.h"
#include "backends/models/family.h"

namespace reshard {

/// A tensor of the hub, with what its family says of it.
struct Weight {
  static constexpr int kNone = -1;

  Tensor tensor;
  DType dtype = DType::bf16;  ///< What a layout made from the model holds it in.
  int layer = kNone;          ///< Its place in Model::layers().
  int expert = kNone;         ///< If it belongs to one routed expert alone.
  std::optional<std::size_t> tp_axis = {};
  std::int64_t heads = 0;  ///< Along `tp_axis`, if engines repeat a head rather than cut it.
  bool fp8 = false;        ///< Whether block FP8 is for it.
  bool fp32 = false;       ///< Whether it is held in fp32, whatever the model's type.
  bool buffer = false;     ///< It is no parameter, so FSDP does not shard it.
  bool padded = false;     ///< Its rows are a vocabulary.
};

/// The sizes that decide how the language model can be cut. Those of parts that it lacks are 0.
struct Dimensions {
  std::int64_t layers = 0;      ///< As the hub counts them.
  std::int64_t mtp_layers = 0;  ///< For multi-token prediction.
  std::int64_t vocabulary = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;  ///< 0 under latent attention.
  std::int64_t experts = 0;
  bool tied_head = false;
};

/// What a config does not tell about a model.
struct Variant {
  /// 0 if the family has none. If it is not given, as many as are stored.
  std::optional<std::int64_t> mtp_layers = {};
  /// Whether the checkpoint at hand, if there is one, has the hub tensor of this name. The Model keeps a copy.
  std::function<bool(const std::string&)> stored = {};
};

/// Whether the config, or else its family, says that the head is the embedding.
[[nodiscard]] bool ties_head(const Config& config);

struct Expansion;

/// The logical tensors of a model of a known family. A tied head is not one of them.
class Model {
 public:
  /// The weights get the config's type, or bf16 if it has none. Throws InputError for an unknown family.
  explicit Model(const Config& config, Variant variant = {});

  /// Sets the type of every weight that is not always in fp32.
  /// f8_e4m3 means block FP8, for the weights that it is for; the others get bf16, unless they have fp16.
  void set_dtype(DType dtype);
  /// Gives each such weight the type that `layout` holds it in; or `only` that type.
  void adopt_types(const Layout& layout, std::optional<DType> only = {});

  [[nodiscard]] const Config& config() const;
  [[nodiscard]] const Family& family() const;
  [[nodiscard]] const Dimensions& dimensions() const;

  /// In the family's order, which is transformers'.
  [[nodiscard]] std::span<const Weight> weights() const { return weights_; }
  /// The prefix on the hub of each layer of every stack, in the same order.
  [[nodiscard]] std::span<const std::string> layers() const;

  /// Null if the model has no such tensor. For a tied head, the embedding.
  [[nodiscard]] const Weight* find(std::string_view name) const;

  /// The name of a tied head, with that of the weight that it is.
  [[nodiscard]] const std::map<std::string, std::string>& aliases() const;
  /// The names of weights, each with a name under which the hub stores it once more, as MTP layers do the embedding.
  [[nodiscard]] const std::multimap<std::string, std::string>& copies() const;

  /// For the tables of this folder.
  [[nodiscard]] const Expansion& expansion() const { return *expansion_; }

 private:
  std::shared_ptr<const Expansion> expansion_;
  std::vector<Weight> weights_;
};

/// The type for one buffer that holds all of `weights` without loss. Throws InputError if there is none.
[[nodiscard]] DType common_dtype(std::span<const Weight* const> weights);

[[nodiscard]] std::vector<Tensor> tensors_of(std::span<const Weight* const> weights);

}  // namespace reshard
