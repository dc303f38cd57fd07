#include "interface/block_fp8.h"
#include "interface/layout/casts.h"
#include "interface/support/fail.h"
#include "resharder/transforms/passes.h"

namespace reshard::transforms {

void dequantize(Pipeline& pipeline, const TensorsByName& target) {
  Pass pass(pipeline);
  for (const Pass::Entry& matrix : pass.tensors().entries()) {
    const Tensor& tensor = *matrix.tensor;
    if (matrix.dtype != DType::f8_e4m3 || tensor.shape.size() != 2 || !pass.covers(tensor.name)) continue;
    const Tensor expected = fp8::scales_of(tensor);
    const Pass::Entry* scales = pass.tensors().find(expected.name);
    const Pass::Entry* wanted = target.find(tensor.name);
    const bool adapted = is_adapted(tensor, pass.tensors(), target);
    if (scales == nullptr || wanted == nullptr || !(adapted || is_castable(wanted->dtype))) continue;
    if (scales->tensor->shape != expected.shape) {
      fail("{} has shape {}, but blocks of {} x {} in {} call for {}", expected.name, to_string(scales->tensor->shape),
           fp8::kBlock, fp8::kBlock, to_string(tensor.shape), to_string(expected.shape));
    }
    const Pass::Fetched fetched = pass.fetch(matrix, *scales, DType::f32, {"blocks", fp8::blocks_of});
    pass.drop(matrix);
    pass.make(matrix, {tensor, adapted ? DType::f32 : type_for(*wanted), same_box()}, [&](Formula formula) {
      formula.scales = fetched(formula.rect);
      return formula;
    });
  }
  std::move(pass).finish();
}

}  // namespace reshard::transforms
