#include "resharder/transforms/transform_plan.h"

#include <set>

#include "resharder/transforms/matrix_transform.h"

namespace reshard {
namespace {

/// The box and the strides of `slice`, with axes of one index in front until there are two.
std::pair<Box, Strides> as_matrix(Slice slice) {
  const std::size_t missing = 2 - slice.box.size();
  slice.box.insert(slice.box.begin(), missing, {0, 1});
  slice.strides.insert(slice.strides.begin(), missing, 1);
  return {std::move(slice.box), std::move(slice.strides)};
}

class TransformPlanner {
 public:
  TransformPlanner(const SourceRanks& source, const QuantScheme& scheme, bool power_of_two_scales)
      : source_(source),
        scheme_(scheme),
        consumed_(source.index.tables().tensors.size()),
        layout_(source),
        operands_(source, workspace_),
        maxima_(source, workspace_, scheme, power_of_two_scales) {}

  TransformPlan plan(std::span<const MatrixTransform> transforms, const Subset& only) && {
    std::vector<Operands> operands;
    for (const MatrixTransform& transform : transforms) operands.push_back(fetch_operands(transform));
    layout_.add_source_buffers(consumed_);
    const std::int64_t operand_bytes = workspace_.size();
    for (std::size_t index = 0; index < transforms.size(); ++index) add_matrix(transforms[index], operands[index]);

    TransformPlan plan{std::move(layout_).build(), only ? subset_after(*only) : Subset()};
    const LocalRanks ranks(plan.layout, source_.placement.source_process, source_.process, 0);
    for (std::size_t index = 0; index < computed_.size(); ++index) {
      computed_[index].number = ranks.number(rows_[index].rank, rows_[index].row);
      computed_[index].input = ranks.number(rows_[index].rank, rows_[index].input_row);
    }
    plan.computed = std::move(computed_);
    plan.workspace_number = ranks.end_number();
    plan.workspace_bytes = workspace_.size();
    plan.operand_bytes = operand_bytes;
    plan.fetches_operands = !operands_.is_empty();
    if (plan.fetches_operands) {
      plan.exchanges.push_back(std::move(operands_).build(source_.index.layout(), own_buffers_among(ranks)));
    }
    if (!maxima_.is_empty()) {
      auto [maxima, exchange] = std::move(maxima_).build();
      plan.maxima = std::move(maxima);
      plan.exchanges.push_back(std::move(exchange));
    }
    return plan;
  }

 private:
  using LocalRow = DerivedLayoutBuilder::LocalRow;

  /// Where a matrix's will be. Those that it does not have are empty.
  struct Operands {
    ExchangeBuilder::Fetched scales, b, a, scale;
  };

  Operands fetch_operands(const MatrixTransform& transform) {
    consumed_[transform.matrix] = true;
    const auto fetch = [&](int tensor, const BoxMap& boxes) {
      consumed_[tensor] = true;
      return operands_.fetch(transform.matrix, source_.tensor(tensor), DType::f32, boxes);
    };
    const auto fetch_whole = [&](int tensor) {
      return fetch(tensor, {"whole", [all = whole(source_.tensor(tensor).shape)](const Box&) { return all; }});
    };
    Operands operands;
    if (transform.scales) {
      operands.scales = fetch(*transform.scales, {"blocks", [this](const Box& box) { return scheme_.blocks_of(box); }});
    }
    if (const auto& adapter = transform.adapter) {
      const auto rows_of_b = [rank = adapter->rank](const Box& box) { return Box{box[0], {0, rank}}; };
      operands.b = fetch(adapter->b, {"rows", rows_of_b});
      operands.a = fetch_whole(adapter->a);
      operands.scale = fetch_whole(adapter->scale);
    }
    return operands;
  }

  void add_matrix(const MatrixTransform& transform, const Operands& operands) {
    using enum Formula::Result;
    const Tensor& matrix = source_.tensor(transform.matrix);
    const BoxMap same{"same", [](const Box& box) { return box; }};
    const std::size_t first = computed_.size();
    add_tensor(transform, operands, matrix, same, transform.is_quantized ? codes : values);
    if (!transform.is_quantized) return;
    // A block's scale is sent by whoever has its first element.
    const BoxMap first_elements{"scales", [this](const Box& box) { return scheme_.blocks_that_begin_in(box); }};
    const std::size_t count = computed_.size() - first;
    add_tensor(transform, operands, scheme_.scales_of(matrix), first_elements, scales);
    maxima_.add(transform.matrix, std::span(computed_).subspan(first, count),
                std::span(computed_).subspan(first + count));
  }

  void add_tensor(const MatrixTransform& transform, const Operands& operands, const Tensor& tensor, const BoxMap& boxes,
                  Formula::Result result) {
    const DType dtype = result == Formula::Result::scales ? scheme_.scale_type : transform.dtype;
    computed_names_.push_back(tensor.name);
    for (const LocalRow& row : layout_.add(transform.matrix, tensor, dtype, boxes)) {
      rows_.push_back(row);
      ComputedBuffer& buffer = computed_.emplace_back(ComputedBuffer{tensor.name, dtype, {}});
      const DType held = source_.type_of(row.input_row);
      const std::int64_t size = size_of(held);
      for (const Slice* slice : row.slices) {
        const auto [box, strides] = as_matrix(*slice);
        Formula formula{.rect = Rect::of(boxes.apply(box)),
                        .blocks = Rect::of(scheme_.blocks_of(box)),
                        .held = {slice->offset * size, strides[0] * size, strides[1] * size, 0, held},
                        .addend = slice->addend,
                        .result = result};
        if (transform.scales) formula.scales = operands.scales(box);
        if (transform.adapter) {
          formula.adapter = {operands.b(box), operands.a(box), operands.scale(box), transform.adapter->rank,
                             source_.tensor(transform.matrix).shape[1]};
        }
        buffer.formulas.push_back(formula);
      }
    }
  }

  [[nodiscard]] Subset subset_after(const std::vector<std::string>& only) const {
    std::set<std::string> names(only.begin(), only.end());
    for (int tensor = 0; tensor < std::ssize(consumed_); ++tensor) {
      if (consumed_[tensor]) names.erase(source_.tensor(tensor).name);
    }
    names.insert(computed_names_.begin(), computed_names_.end());
    return std::vector(names.begin(), names.end());
  }

  [[nodiscard]] std::vector<Exchange::Place> own_buffers_among(const LocalRanks& ranks) const {
    std::vector<Exchange::Place> places;
    for (const auto& [rank, buffers] : ranks.ranks()) {
      for (std::int32_t number = buffers.first_number; const LocalBuffer& buffer : buffers.local_buffers) {
        if (buffer.index < std::ssize(source_.index.tables().buffers)) places.push_back({.source = number++});
      }
    }
    return places;
  }

  const SourceRanks& source_;
  const QuantScheme& scheme_;
  std::vector<bool> consumed_;  ///< The tensors that are not sent as they are.
  WorkspaceAllocator workspace_;
  DerivedLayoutBuilder layout_;
  ExchangeBuilder operands_;
  BlockMaximaBuilder maxima_;
  std::vector<ComputedBuffer> computed_;
  std::vector<LocalRow> rows_;  ///< Of those.
  std::vector<std::string> computed_names_;
};

}  // namespace

std::optional<TransformPlan> plan_transforms(const Layout& source, const Layout& target, const RankPlacement& placement,
                                             int process, const Subset& only, bool power_of_two_scales) {
  const std::vector<MatrixTransform> transforms = find_matrix_transforms(source, target, only, kBlockFp8);
  if (transforms.empty()) return std::nullopt;
  const SourceRanks ranks{TensorIndex(source), placement, process};
  return TransformPlanner(ranks, kBlockFp8, power_of_two_scales).plan(transforms, only);
}

Layout transformed_layout(const Layout& source, const Layout& target) {
  // As a process sees it that has no rank of the source.
  const RankPlacement placement = RankPlacement::separate(source.ranks(), target.ranks(), 1, 1);
  const std::optional<TransformPlan> plan = plan_transforms(source, target, placement, 1);
  return plan ? plan->layout : source;
}

}  // namespace reshard
