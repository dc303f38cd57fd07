#include "interface/block_fp8.h"
#include "interface/casts.h"
#include "interface/fail.h"
#include "transforms/stages.h"

namespace reshard::transforms {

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
    stage.make(matrix, {tensor, adapted ? DType::f32 : type_for(*wanted), same_box()}, [&](Formula formula) {
      formula.scales = fetched(formula.rect);
      return formula;
    });
  }
  std::move(stage).finish();
}

}  // namespace reshard::transforms
