#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/dtype.h>

#include "backends/models/config.h"

// What is known of the tensors of any architecture, by their names on the hub.

namespace reshard {

/// The tensors that transformers or an engine keeps in fp32, whatever the model's type.
class Fp32Tensors {
 public:
  /// `data` is as in HubFormOptions, but adds to the built-in data.
  explicit Fp32Tensors(const Config& config, std::string_view data = {});

  /// Whether this one, if it is in fp32, must stay so where the others are cast to `dtype`.
  [[nodiscard]] bool has(std::string_view name, DType dtype) const;

 private:
  std::vector<std::string> always_;
  std::vector<std::string> beside_fp16_;
};

/// The tensors that repeat another if the config ties the embeddings, each with that other. It leaves out the usual
/// pair of `lm_head` and `embed_tokens`. Names may be patterns, whose first wildcard is a layer's number.
[[nodiscard]] std::map<std::string, std::string> tied_copies(const Config& config);

}  // namespace reshard
