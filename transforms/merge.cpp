#include <Eigen/Core>

#include "interface/casts.h"
#include "interface/fail.h"
#include "interface/geometry.h"
#include "interface/lora.h"
#include "transforms/stages.h"

namespace reshard::transforms {
namespace {

/// What one patch needs of an adapter: its own rows of B, and all of A.
struct Factors {
  const float* b;
  const float* a;
  const float* scale;
  std::int64_t first_row;
  std::int64_t rank;
  std::int64_t width;
};

/// Adds the change to `kCount` columns from `column` on.
///
/// Each sum runs over the rank in order. Eigen's own product orders it by the shape of the tile, and the result must
/// not depend on how the matrix is cut.
template <int kCount>
void add_to_columns(const Factors& factors, const Tile& to, std::int64_t column) {
  using Run = Eigen::Array<float, kCount, 1>;
  for (std::int64_t row = to.rect.rows.begin; row < to.rect.rows.end; ++row) {
    const float* b = factors.b + (row - factors.first_row) * factors.rank;
    Run sum = Run::Zero();
    for (std::int64_t step = 0; step < factors.rank; ++step) {
      sum += b[step] * Eigen::Map<const Run>(factors.a + step * factors.width + column);
    }
    Eigen::Map<Run>(reinterpret_cast<float*>(to.row(row)) + (column - to.rect.columns.begin)) += sum * *factors.scale;
  }
}

Maker merger(const Patch& patch, const Factors& factors) {
  constexpr int kRun = 32;  // As many sums as stay in registers.
  return by_way_of_fp32([=](const Tile& to) {
    patch.copy_to(to);
    if (*factors.scale == 0) return;
    std::int64_t column = to.rect.columns.begin;
    for (; column + kRun <= to.rect.columns.end; column += kRun) add_to_columns<kRun>(factors, to, column);
    for (; column < to.rect.columns.end; ++column) add_to_columns<1>(factors, to, column);
  });
}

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
  stage.make(matrix, {tensor, dtype, same_box(), [&](const Patch& patch) {
                        const auto at = [&](const Stage::Fetched& fetched) {
                          return reinterpret_cast<const float*>(fetched(patch));
                        };
                        return merger(patch, {at(fetched_b), at(fetched_a), at(fetched_scale), patch.rect().rows.begin,
                                              rank, tensor.shape[1]});
                      }});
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
