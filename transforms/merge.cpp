#include "interface/casts.h"
#include "interface/fail.h"
#include "interface/geometry.h"
#include "interface/lora.h"
#include "transforms/stages.h"

namespace reshard::transforms {
namespace {

const Stage::Entry& part_of_adapter(const Stage& stage, const Tensor& matrix, std::string_view suffix) {
  const Stage::Entry* part = stage.tensors().find(matrix.name + std::string(suffix));
  if (part == nullptr) fail("the adapter of {0} lacks {0}{1}", matrix.name, suffix);
  return *part;
}

void merge(Stage& stage, const Stage::Entry& matrix, DType dtype) {
  const Tensor& tensor = *matrix.tensor;
  const Stage::Entry& a = part_of_adapter(stage, tensor, lora::kA);
  const Stage::Entry& b = part_of_adapter(stage, tensor, lora::kB);
  const Stage::Entry& scale = part_of_adapter(stage, tensor, lora::kScale);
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
  const Stage::Fetched fetched_b = stage.fetch(matrix, b, DType::f32, {"rows", rows_of_b});
  const Stage::Fetched fetched_a = stage.fetch(matrix, a, DType::f32, {"all", [&](const Box&) { return whole(of_a); }});
  const Stage::Fetched fetched_scale =
      stage.fetch(matrix, scale, DType::f32, {"all", [](const Box&) { return Box{}; }});
  stage.drop(matrix);
  stage.make(matrix, {tensor, dtype, same_box()}, [&](Formula formula) {
    const Rect& rect = formula.rect;
    formula.adapter = {fetched_b(rect), fetched_a(rect), fetched_scale(rect), rank, tensor.shape[1]};
    return formula;
  });
}

}  // namespace

bool is_adapted(const Tensor& matrix, const Directory& source, const Directory& target) {
  return std::ranges::any_of(std::array{lora::kA, lora::kB, lora::kScale}, [&](std::string_view suffix) {
    const std::string name = matrix.name + std::string(suffix);
    return source.find(name) != nullptr && target.find(name) == nullptr;
  });
}

void merge_adapters(Pipeline& pipeline, const Directory& target) {
  Stage stage(pipeline);
  for (const Stage::Entry& matrix : stage.tensors().entries()) {
    const Stage::Entry* wanted = target.find(matrix.tensor->name);
    if (wanted != nullptr && stage.covers(matrix.tensor->name) && is_adapted(*matrix.tensor, stage.tensors(), target)) {
      merge(stage, matrix, type_for(*wanted));
    }
  }
  std::move(stage).finish();
}

}  // namespace reshard::transforms
