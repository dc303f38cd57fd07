#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <reshard/sink.h>
#include <reshard/source.h>

// These are a source and a sink for any layout, such as one from make_layout(), over memory that their caller owns.
// Each takes the memory of `layout.buffers(rank)`, in that order.

namespace reshard {

class MemorySource : public ShardSource {
 public:
  MemorySource(Layout layout, int rank, std::vector<ConstMemory> memory)
      : layout_(std::move(layout)), rank_(rank), memory_(std::move(memory)) {}

  /// Between updates: the `buffer`-th buffer has moved.
  void rebind(std::size_t buffer, ConstMemory memory) { memory_.at(buffer) = memory; }

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override { return memory_; }

 private:
  Layout layout_;
  int rank_;
  std::vector<ConstMemory> memory_;
};

class MemorySink : public Sink {
 public:
  MemorySink(Layout layout, int rank, std::vector<Memory> memory);

  /// Between updates: the `buffer`-th buffer has moved.
  void rebind(std::size_t buffer, Memory memory) { memory_.at(buffer) = memory; }

  /// What the memory holds. Nullopt before the first update, and after one that failed part-way.
  [[nodiscard]] std::optional<Version> version() const { return version_; }
  /// Between updates: the memory has lost what it held, or never held weights.
  void lose_weights() noexcept {
    version_.reset();
    has_weights_ = false;
  }
  /// Between updates: the memory is whole but for what the next update writes, so that may be of only some tensors.
  /// So it is when the engine has loaded weights by itself, or when an update of those same tensors has failed.
  void trust_weights() noexcept { has_weights_ = true; }

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::span<const Memory> begin(Version version) override;
  /// Copies each buffer to its memory.
  void take(const TensorGroup& group) override;
  [[nodiscard]] bool takes_on_device() const override { return true; }
  void commit(Version version) override;
  void abort(Aftermath aftermath) noexcept override;
  [[nodiscard]] bool has_weights() const override { return has_weights_; }
  [[nodiscard]] std::span<const ConstMemory> weights() override;

 private:
  /// A buffer that comes through take().
  struct Taken {
    std::size_t index;
    std::string_view name;
    std::size_t bytes;
  };

  [[nodiscard]] Memory memory_for(const Taken& buffer) const;

  Layout layout_;
  int rank_;
  std::vector<Memory> memory_;
  std::vector<Taken> taken_;
  std::vector<ConstMemory> shown_;
  std::optional<Version> version_;
  bool has_weights_ = true;
};

}  // namespace reshard
