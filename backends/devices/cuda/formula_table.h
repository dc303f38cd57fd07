#pragma once

#include <span>
#include <vector>

#include "backends/devices/cuda/gpu.h"

namespace reshard::cuda {

/// The workspace, and after it the formulas as the kernels read them. They are in pinned memory, and have a copy in the
/// GPU's memory if that takes at most `most_bytes`. If not, kernels read the pinned one, which is slower.
///
/// Each call's work on the GPU is over when it returns.
class FormulaTable {
 public:
  /// Keeps references to `gpu` and to the elements of `computed`.
  FormulaTable(const Gpu& gpu, std::span<const ComputedBuffer> computed, std::int64_t workspace_bytes,
               std::int64_t most_bytes);

  [[nodiscard]] Memory workspace() const { return host_.bytes.first(workspace_bytes_); }
  /// Brings some bytes of the GPU's copy up to date.
  void upload(Interval bytes) const;

  /// Where the kernels find the formulas of `buffer`.
  [[nodiscard]] Address list_of(const ComputedBuffer& buffer) const { return on_gpu(formulas_of(buffer).data()); }
  /// Tells them where its input is, or 0 if that is not on the GPU. They see that after upload_formulas().
  void set_input(const ComputedBuffer& buffer, Address input);
  void upload_formulas();

  /// As Device's, in one launch, for the inputs that are on the GPU.
  void find_maxima() const;

  [[nodiscard]] Footprint footprint() const { return {std::ssize(host_.bytes), std::ssize(device_copy_.bytes)}; }

 private:
  [[nodiscard]] std::span<PlacedFormula> formulas_of(const ComputedBuffer& buffer) const {
    return lists_[&buffer - first_buffer_];
  }
  [[nodiscard]] Address on_gpu(const void* on_host) const;

  const Gpu& gpu_;
  const ComputedBuffer* first_buffer_;
  std::int64_t workspace_bytes_;
  std::vector<std::span<PlacedFormula>> lists_;  ///< By buffer.
  AmaxLaunch amax_;
  bool is_uploaded_ = true;
  OwnedStream stream_;
  Event done_;
  Allocation host_;
  Allocation device_copy_;
};

}  // namespace reshard::cuda
