#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "interface/geometry.h"
#include "interface/workshop.h"

namespace reshard::transforms {

/// The memory of all that is small in a pipeline: operands, maxima, and the formulas that a GPU follows.
/// It is laid out while the pipeline is planned, and then made in one piece.
class Workspace {
 public:
  /// `workshop` is null without a GPU.
  explicit Workspace(std::unique_ptr<Workshop> workshop) : workshop_(std::move(workshop)) {}

  /// Aligned for any type and vector.
  [[nodiscard]] Interval reserve(std::int64_t bytes) {
    const std::int64_t begin = std::exchange(size_, round_up(size_ + bytes, kVectorAlignment));
    return {begin, begin + bytes};
  }
  /// The same for `count` objects that only a GPU needs. Returns their first byte.
  template <class T>
  [[nodiscard]] std::int64_t reserve_for_gpu(std::int64_t count) {
    return reserve(workshop_ ? count * std::int64_t{sizeof(T)} : 0).begin;
  }
  [[nodiscard]] std::int64_t size() const { return size_; }

  void open() {
    if (!workshop_) plain_.resize(size_);
    memory_ = workshop_ ? workshop_->open(size_) : Memory(plain_);
  }

  [[nodiscard]] Memory bytes(Interval range) const { return memory_.subspan(range.begin, range.size()); }
  template <class T>
  [[nodiscard]] T* at(std::int64_t byte) const {
    return reinterpret_cast<T*>(memory_.data() + byte);
  }

  [[nodiscard]] Workshop* workshop() const { return workshop_.get(); }
  template <class T>
  [[nodiscard]] const T* on_gpu(std::int64_t byte) const {
    return reinterpret_cast<const T*>(workshop_->twin() + byte);
  }
  [[nodiscard]] Footprint footprint() const { return workshop_ ? workshop_->footprint() : Footprint{size_, 0}; }

 private:
  static constexpr std::int64_t kVectorAlignment = 16;

  std::unique_ptr<Workshop> workshop_;
  std::int64_t size_ = 0;
  std::vector<std::byte> plain_;
  Memory memory_;
};

}  // namespace reshard::transforms
