#include <set>

#include "interface/block_fp8.h"
#include "interface/layout/casts.h"
#include "interface/support/fail.h"
#include "interface/support/small_floats.h"
#include "resharder/transforms/block_amax.h"
#include "resharder/transforms/passes.h"

// The edges of a matrix's blocks and of its shards cut it into *cells*, each of which lies in one block and one shard.
// A rank gives each of its cells the largest magnitude that its shard has in that block. Those are a small tensor that
// is sharded like the matrix, and it fetches the others of the blocks that it touches. So only those of blocks that
// straddle shards ever travel.

namespace reshard::transforms {
namespace {

constexpr std::string_view kMaximaSuffix = " (maxima)";

class Cells {
 public:
  Cells(const Shape& shape, std::span<const TensorIndex::Region> regions) {
    for (std::size_t axis = 0; axis < edges_.size(); ++axis) {
      std::set<std::int64_t> edges{shape[axis]};
      for (std::int64_t edge = 0; edge < shape[axis]; edge += fp8::kBlock) edges.insert(edge);
      for (const TensorIndex::Region& region : regions) edges.insert({region.box[axis].begin, region.box[axis].end});
      edges_[axis].assign(edges.begin(), edges.end());
    }
  }

  [[nodiscard]] Shape shape() const { return {std::ssize(edges_[0]) - 1, std::ssize(edges_[1]) - 1}; }

  /// Calls `visit` for each of some `cells`, row-major, with the number of its block among `blocks`.
  template <class Visit>
  void for_each(const Rect& cells, const Rect& blocks, Visit visit) const {
    for (std::int64_t row = cells.rows.begin; row < cells.rows.end; ++row) {
      for (std::int64_t column = cells.columns.begin; column < cells.columns.end; ++column) {
        visit(blocks.number_of(edges_[0][row] / fp8::kBlock, edges_[1][column] / fp8::kBlock));
      }
    }
  }

  /// The cells of a shard.
  [[nodiscard]] Box within(Box box) const {
    for (std::size_t axis = 0; axis < edges_.size(); ++axis) {
      // The last block may end beyond the last edge.
      const auto cell_at = [&](std::int64_t edge) {
        return std::lower_bound(edges_[axis].begin(), edges_[axis].end() - 1, edge) - edges_[axis].begin();
      };
      box[axis] = {cell_at(box[axis].begin), cell_at(box[axis].end)};
    }
    return box;
  }

  /// The cells of the blocks that a shard touches.
  [[nodiscard]] Box around(const Box& box) const {
    Box blocks = fp8::blocks_of(box);
    for (Interval& axis : blocks) axis = {axis.begin * fp8::kBlock, axis.end * fp8::kBlock};
    return within(std::move(blocks));
  }

 private:
  std::array<std::vector<std::int64_t>, 2> edges_;
};

using SharedCells = std::shared_ptr<const Cells>;

/// A block's scale is sent by whoever has its first element.
Box blocks_that_begin_in(Box box) {
  for (Interval& axis : box) axis = {ceil_div(axis.begin, fp8::kBlock), ceil_div(axis.end, fp8::kBlock)};
  return box;
}

/// An engine has one scale for each block of its own shard, so that must be a block of the matrix too.
void require_whole_blocks(const Tensor& matrix, std::span<const TensorIndex::Region> regions) {
  std::map<int, std::vector<const Box*>> by_rank;
  for (const TensorIndex::Region& region : regions) {
    for (const TensorIndex::Replica& replica : region.replicas) by_rank[replica.rank].push_back(&region.box);
  }
  for (const auto& [rank, boxes] : by_rank) {
    for (const Box* box : boxes) {
      Box around = fp8::blocks_of(*box);
      for (std::size_t axis = 0; axis < around.size(); ++axis) {
        around[axis] = {around[axis].begin * fp8::kBlock, std::min(around[axis].end * fp8::kBlock, matrix.shape[axis])};
      }
      std::vector<Box> left{around};
      for (const Box* other : boxes) subtract(left, *other);
      if (left.empty()) continue;
      fail("target rank {} holds {} of {}, which splits a block of {} x {}", rank, to_string(*box), matrix.name,
           fp8::kBlock, fp8::kBlock);
    }
  }
}

struct MatrixCells {
  std::string name;
  SharedCells cells;
};

std::vector<MatrixCells> plan_maxima(Pipeline& pipeline, const TensorsByName& target) {
  Pass pass(pipeline);
  const TensorIndex targets(target.layout());
  std::set<int> target_forms;
  std::map<int, SharedCells> cells_of_form;
  std::vector<MatrixCells> matrices;
  const Workspace& workspace = pass.workspace();
  const auto amax = std::make_shared<BlockAmax>(pass.workspace(), pass.threads());
  pass.after_fetching([amax] { amax->run(); });
  for (const Pass::Entry& matrix : pass.tensors().entries()) {
    const Tensor& tensor = *matrix.tensor;
    const Pass::Entry* wanted = target.find(tensor.name);
    if (wanted == nullptr || wanted->dtype != DType::f8_e4m3 || !is_castable(matrix.dtype)) continue;
    const std::string scales = fp8::scales_of(tensor).name;
    if (tensor.shape.size() != 2 || wanted->tensor->shape != tensor.shape || !pass.covers(tensor.name) ||
        target.find(scales) == nullptr || pass.tensors().find(scales) != nullptr) {
      continue;
    }
    if (!pass.covers(scales)) fail("the option 'only' has {}, so it needs {} too", tensor.name, scales);
    if (target_forms.insert(targets.form_of(wanted->number)).second) {
      require_whole_blocks(tensor, targets.regions_of(wanted->number));
    }
    SharedCells& cells = cells_of_form[pass.tensor_index().form_of(matrix.number)];
    if (!cells) cells = std::make_shared<Cells>(tensor.shape, pass.tensor_index().regions_of(matrix.number));
    const DerivedTensor derived{{tensor.name + std::string(kMaximaSuffix), cells->shape()},
                                DType::bf16,
                                {"cells", [&](const Box& box) { return cells->within(box); }}};
    pass.keep(matrix, derived, [&](const FormulaView& view, std::int64_t of_cells) {
      pass.after_fetching([&workspace, cells, of_cells, of_blocks = amax->add(view, tensor.name),
                           own = Rect::of(cells->within(view.rect().box())), blocks = view.formula().blocks] {
        auto* next = workspace.at<std::uint16_t>(of_cells);
        cells->for_each(own, blocks,
                        [&](std::int64_t block) { *next++ = workspace.at<std::uint16_t>(of_blocks)[block]; });
      });
    });
    matrices.push_back({tensor.name, cells});
  }
  amax->close();
  std::move(pass).finish();
  return matrices;
}

void encode(Pass& pass, const MatrixCells& matrices, bool power_of_two) {
  const Pass::Entry& matrix = *pass.tensors().find(matrices.name);
  const SharedCells& cells = matrices.cells;
  const Pass::Fetched maxima = pass.fetch(matrix, *pass.tensors().find(matrices.name + std::string(kMaximaSuffix)),
                                          DType::bf16, {"around", [&](const Box& box) { return cells->around(box); }});

  Workspace& workspace = pass.workspace();
  std::map<Box, std::int64_t> known;
  const auto multipliers_of = [&](const Formula& formula) {
    const Rect& blocks = formula.blocks;
    const auto [entry, is_new] = known.try_emplace(blocks.box());
    if (!is_new) return entry->second;
    entry->second = workspace.reserve(blocks.elements() * size_of(DType::f32)).begin;
    pass.after_fetching([&workspace, cells, blocks, power_of_two, first = entry->second, fetched = maxima(formula.rect),
                         around = Rect::of(cells->around(formula.rect.box()))] {
      const std::span values(workspace.at<float>(first), blocks.elements());
      std::ranges::fill(values, 0.0F);
      const auto* next = workspace.at<std::uint16_t>(fetched);
      cells->for_each(around, blocks,
                      [&](std::int64_t block) { values[block] = std::max(values[block], fp8::from_bf16(*next++)); });
      for (float& value : values) value = power_of_two ? fp8::power_of_two_multiplier(value) : fp8::multiplier(value);
    });
    return entry->second;
  };
  const auto giving = [&](Formula::Result result) {
    return [&, result](Formula formula) {
      formula.multipliers = multipliers_of(formula);
      formula.result = result;
      return formula;
    };
  };
  pass.drop(matrix);
  pass.make(matrix, {*matrix.tensor, DType::f8_e4m3, same_box()}, giving(Formula::Result::codes));
  pass.make(matrix, {fp8::scales_of(*matrix.tensor), DType::f32, {"scales", blocks_that_begin_in}},
            giving(Formula::Result::scales));
}

}  // namespace

void quantize(Pipeline& pipeline, const TensorsByName& target, bool power_of_two_scales) {
  const std::vector<MatrixCells> matrices = plan_maxima(pipeline, target);
  if (matrices.empty()) return;
  Pass pass(pipeline);
  for (const MatrixCells& matrix : matrices) encode(pass, matrix, power_of_two_scales);
  std::move(pass).finish();
}

}  // namespace reshard::transforms
