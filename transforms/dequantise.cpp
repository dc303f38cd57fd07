#include "interface/block_fp8.h"
#include "interface/casts.h"
#include "interface/fail.h"
#include "transforms/e4m3.h"
#include "transforms/stages.h"

namespace reshard::transforms {
namespace {

constexpr std::array<float, 256> kValues = [] {
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < values.size(); ++code) values[code] = fp8::decode(static_cast<std::uint8_t>(code));
  return values;
}();

/// `scales` has those of the blocks that `patch` touches.
Maker decoder(const Patch& patch, const float* scales) {
  const Rect blocks = Rect::of(fp8::blocks_of({patch.rect().rows, patch.rect().columns}));
  return by_way_of_fp32([=](const Tile& to) {
    patch.visit(to.rect, DType::f8_e4m3, [&](const Tile& codes) {
      const Tile part = to.part(codes.rect);
      for (std::int64_t row = part.rect.rows.begin; row < part.rect.rows.end; ++row) {
        const auto* code = reinterpret_cast<const std::uint8_t*>(codes.row(row));
        auto* value = reinterpret_cast<float*>(part.row(row));
        const float* of_row = scales + (row / fp8::kBlock - blocks.rows.begin) * blocks.columns.size();
        for_each_step(part.rect.columns, fp8::kBlock, [&](Interval columns) {
          const float scale = of_row[columns.begin / fp8::kBlock - blocks.columns.begin];
          for (std::int64_t left = columns.size(); left > 0; --left) *value++ = kValues[*code++] * scale;
        });
      }
    });
  });
}

}  // namespace

void dequantise(Pipeline& pipeline, const Directory& target) {
  Stage stage(pipeline);
  for (const Stage::Entry& matrix : stage.tensors().entries()) {
    const Tensor& tensor = *matrix.tensor;
    if (matrix.dtype != DType::f8_e4m3 || tensor.shape.size() != 2 || !stage.covers(tensor.name)) continue;
    const Tensor expected = fp8::scales_of(tensor);
    const Stage::Entry* scales = stage.tensors().find(expected.name);
    const Stage::Entry* wanted = target.find(tensor.name);
    const bool adapted = is_adapted(tensor, stage.tensors(), target);
    if (scales == nullptr || wanted == nullptr || !(adapted || is_castable(wanted->dtype))) continue;
    if (scales->tensor->shape != expected.shape) {
      fail("{} has shape {}, but blocks of {} x {} in {} call for {}", expected.name, to_string(scales->tensor->shape),
           fp8::kBlock, fp8::kBlock, to_string(tensor.shape), to_string(expected.shape));
    }
    const Stage::Fetched fetched = stage.fetch(matrix, *scales, DType::f32, {"blocks", fp8::blocks_of});
    stage.drop(matrix);
    stage.make(matrix, {tensor, adapted ? DType::f32 : type_for(*wanted), same_box(), [&](const Patch& patch) {
                          return decoder(patch, reinterpret_cast<const float*>(fetched(patch)));
                        }});
  }
  std::move(stage).finish();
}

}  // namespace reshard::transforms
