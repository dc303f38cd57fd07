#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "interface/layout/geometry.h"
#include "interface/transform_device.h"

namespace reshard::transforms {

/// The memory of all that is small in a pipeline: operands, maxima, and the formulas that a GPU follows.
/// It is laid out while the pipeline is planned, and then made in one piece.
class Workspace {
 public:
  /// `gpu_device` is null without a GPU.
  explicit Workspace(std::unique_ptr<TransformDevice> gpu_device) : gpu_device_(std::move(gpu_device)) {}

  /// Aligned for any type and vector.
  [[nodiscard]] Interval reserve(std::int64_t bytes) {
    const std::int64_t begin = std::exchange(size_, round_up(size_ + bytes, kVectorAlignment));
    return {begin, begin + bytes};
  }
  /// The same for `count` objects that only a GPU needs. Returns their first byte.
  template <class T>
  [[nodiscard]] std::int64_t reserve_for_gpu(std::int64_t count) {
    return reserve(gpu_device_ ? count * std::int64_t{sizeof(T)} : 0).begin;
  }
  [[nodiscard]] std::int64_t size() const { return size_; }

  void open() {
    if (!gpu_device_) plain_.resize(size_);
    memory_ = gpu_device_ ? gpu_device_->open(size_) : Memory(plain_);
  }

  [[nodiscard]] Memory bytes(Interval range) const { return memory_.subspan(range.begin, range.size()); }
  template <class T>
  [[nodiscard]] T* at(std::int64_t byte) const {
    return reinterpret_cast<T*>(memory_.data() + byte);
  }

  [[nodiscard]] TransformDevice* gpu_device() const { return gpu_device_.get(); }
  template <class T>
  [[nodiscard]] const T* on_gpu(std::int64_t byte) const {
    return reinterpret_cast<const T*>(gpu_device_->device_copy() + byte);
  }
  [[nodiscard]] Footprint footprint() const { return gpu_device_ ? gpu_device_->footprint() : Footprint{size_, 0}; }

 private:
  static constexpr std::int64_t kVectorAlignment = 16;

  std::unique_ptr<TransformDevice> gpu_device_;
  std::int64_t size_ = 0;
  std::vector<std::byte> plain_;
  Memory memory_;
};

}  // namespace reshard::transforms
