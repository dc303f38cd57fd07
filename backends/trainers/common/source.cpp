#include "backends/trainers/common/source.h"

#include <algorithm>

#include "interface/layout/casts.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

class LookupSource final : public ShardSource {
 public:
  LookupSource(Layout layout, int rank, BufferLookup lookup)
      : layout_(std::move(layout)), rank_(rank), lookup_(std::move(lookup)) {}

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }

  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override {
    std::ranges::transform(buffers_, memory_.begin(), std::ref(lookup_));
    return memory_;
  }

 private:
  Layout layout_;
  int rank_;
  BufferLookup lookup_;
  std::vector<Buffer> buffers_ = layout_.buffers(rank_);
  std::vector<ConstMemory> memory_ = std::vector<ConstMemory>(buffers_.size());
};

}  // namespace

void require_sizes(std::initializer_list<int> sizes) {
  for (const int size : sizes) {
    if (size < 1 || size > kMaxRanks) fail("a parallel size must be from 1 to {}, not {}", kMaxRanks, size);
  }
}

Model trained_model(const std::filesystem::path& config, std::optional<DType> dtype, int mtp_layers) {
  if (dtype && !is_castable(*dtype)) fail("a trainer's weights are F32, BF16 or F16, not {}", to_string(*dtype));
  Model model(Config::read(config), {.mtp_layers = mtp_layers});
  if (mtp_layers != model.dimensions().mtp_layers) fail("a {} model has no MTP layers", model.family().model_type);
  if (dtype) model.set_dtype(*dtype);
  return model;
}

std::unique_ptr<ShardSource> lookup_source(Layout layout, int rank, BufferLookup lookup) {
  return std::make_unique<LookupSource>(std::move(layout), rank, std::move(lookup));
}

}  // namespace reshard
