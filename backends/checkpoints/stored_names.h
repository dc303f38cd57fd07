// This gives a checkpoint's tensors the names and the form that they have on the Hugging Face hub.
#pragma once

#include <string_view>
#include <vector>

#include "backends/checkpoints/checkpoint.h"
#include "backends/models/hub/hub_form.h"

namespace reshard::checkpoints {

[[nodiscard]] bool is_adapter_tensor(std::string_view name);

/// StoredNames take off what a trainer's wrappers have put into names, and then apply the model's HubForm.
class StoredNames {
 public:
  /// `first` are the buffers of rank 0 of `contents`.
  StoredNames(const Config& config, const Contents& contents, const std::vector<StoredBuffer>& first,
              const OpenOptions& options);

  /// Renames the pieces of `stored`, and cuts stacked experts apart. What has no hub form, such as a LoRA
  /// matrix, becomes a refusal. Returns false for a buffer that the model derives anew, such as `inv_freq`.
  [[nodiscard]] bool apply(StoredBuffer& stored) const;

 private:
  void translate(Buffer& buffer) const;

  bool known_family_;
  HubForm form_;
};

}  // namespace reshard::checkpoints
