#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/lora.h"
#include "interface/support/fail.h"
#include "resharder/transforms/passes.h"

namespace reshard::transforms {
namespace {

const Pass::Entry& part_of_adapter(const Pass& pass, const Tensor& matrix, std::string_view suffix) {
  const Pass::Entry* part = pass.tensors().find(matrix.name + std::string(suffix));
  if (part == nullptr) fail("the adapter of {0} lacks {0}{1}", matrix.name, suffix);
  return *part;
}

void merge(Pass& pass, const Pass::Entry& matrix, DType dtype) {
  const Tensor& tensor = *matrix.tensor;
  const Pass::Entry& a = part_of_adapter(pass, tensor, lora::kA);
  const Pass::Entry& b = part_of_adapter(pass, tensor, lora::kB);
  const Pass::Entry& scale = part_of_adapter(pass, tensor, lora::kScale);
  const Shape& of_a = a.tensor->shape;
  const std::int64_t rank = of_a.empty() ? 0 : of_a.front();
  if (tensor.shape.size() != 2 || rank == 0 || of_a != Shape{rank, tensor.shape[1]} ||
      b.tensor->shape != Shape{tensor.shape[0], rank}) {
    fail("{} has shape {}, but its adapter is {} times {}", tensor.name, to_string(tensor.shape),
         to_string(b.tensor->shape), to_string(of_a));
  }
  if (!scale.tensor->shape.empty()) fail("{} is not a scalar", scale.tensor->name);
  if (!is_castable(matrix.dtype)) {
    fail("{} is {}, so an adapter cannot be merged into it", tensor.name, to_string(matrix.dtype));
  }

  const auto rows_of_b = [=](const Box& box) { return Box{box[0], {0, rank}}; };
  const Pass::Fetched fetched_b = pass.fetch(matrix, b, DType::f32, {"rows", rows_of_b});
  const Pass::Fetched fetched_a = pass.fetch(matrix, a, DType::f32, {"all", [&](const Box&) { return whole(of_a); }});
  const Pass::Fetched fetched_scale = pass.fetch(matrix, scale, DType::f32, {"all", [](const Box&) { return Box{}; }});
  pass.drop(matrix);
  pass.make(matrix, {tensor, dtype, same_box()}, [&](Formula formula) {
    const Rect& rect = formula.rect;
    formula.adapter = {fetched_b(rect), fetched_a(rect), fetched_scale(rect), rank, tensor.shape[1]};
    return formula;
  });
}

}  // namespace

bool is_adapted(const Tensor& matrix, const TensorsByName& source, const TensorsByName& target) {
  return std::ranges::any_of(std::array{lora::kA, lora::kB, lora::kScale}, [&](std::string_view suffix) {
    const std::string name = matrix.name + std::string(suffix);
    return source.find(name) != nullptr && target.find(name) == nullptr;
  });
}

void merge_adapters(Pipeline& pipeline, const TensorsByName& target) {
  Pass pass(pipeline);
  for (const Pass::Entry& matrix : pass.tensors().entries()) {
    const Pass::Entry* wanted = target.find(matrix.tensor->name);
    if (wanted != nullptr && pass.covers(matrix.tensor->name) && is_adapted(*matrix.tensor, pass.tensors(), target)) {
      merge(pass, matrix, type_for(*wanted));
    }
  }
  std::move(pass).finish();
}

}  // namespace reshard::transforms
