#include <cstring>
#include <set>

#include "interface/block_fp8.h"
#include "interface/casts.h"
#include "interface/fail.h"
#include "transforms/e4m3.h"
#include "transforms/fp8_kernels.h"
#include "transforms/stages.h"

// The edges of a matrix's blocks and of its shards cut it into *cells*, each of which lies in one block and one shard.
// The cells' largest magnitudes are a small tensor that is sharded like the matrix. A rank finds those of its own, and
// fetches the others of the blocks that it touches. So only those of blocks that straddle shards ever travel.

namespace reshard::transforms {
namespace {

constexpr std::string_view kMaximaSuffix = " (maxima)";
constexpr std::uint16_t kInfinity = 0x7f80;

class Cells {
 public:
  Cells(const Shape& shape, std::span<const Catalog::Region> regions) {
    for (std::size_t axis = 0; axis < edges_.size(); ++axis) {
      std::set<std::int64_t> edges{shape[axis]};
      for (std::int64_t edge = 0; edge < shape[axis]; edge += fp8::kBlock) edges.insert(edge);
      for (const Catalog::Region& region : regions) edges.insert({region.box[axis].begin, region.box[axis].end});
      edges_[axis].assign(edges.begin(), edges.end());
    }
  }

  [[nodiscard]] Shape shape() const { return {std::ssize(edges_[0]) - 1, std::ssize(edges_[1]) - 1}; }

  /// The elements of some cells along one axis.
  [[nodiscard]] Interval elements(std::size_t axis, Interval cells) const {
    return {edges_[axis][cells.begin], edges_[axis][cells.end]};
  }
  [[nodiscard]] std::int64_t block_of(std::size_t axis, std::int64_t cell) const {
    return edges_[axis][cell] / fp8::kBlock;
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

/// Makes the largest magnitude of each cell, as bf16.
Maker surveyor(const Patch& patch, SharedCells cells, std::string name) {
  constexpr std::int64_t kCellsAtOnce = 64;
  return [patch, cells = std::move(cells), name = std::move(name)](const Tile& to) {
    std::array<std::uint16_t, kCellsAtOnce * fp8::kBlock> of_column;  // NOLINT(*-member-init)
    for (std::int64_t row = to.rect.rows.begin; row < to.rect.rows.end; ++row) {
      for_each_step(to.rect.columns, kCellsAtOnce, [&](Interval some) {
        const Rect rect{cells->elements(0, {row, row + 1}), cells->elements(1, some)};
        const auto at = [&](std::int64_t column) { return of_column.data() + (column - rect.columns.begin); };
        std::fill(at(rect.columns.begin), at(rect.columns.end), 0);
        patch.visit(rect, DType::bf16,
                    [&](const Tile& values) { raise_to_column_maxima(values, at(values.rect.columns.begin)); });
        for (std::int64_t cell = some.begin; cell < some.end; ++cell) {
          const Interval columns = cells->elements(1, {cell, cell + 1});
          std::uint16_t largest = 0;
          for (const std::uint16_t value : std::span(at(columns.begin), columns.size()))
            largest = std::max(largest, value);
          if (largest >= kInfinity) {
            fail("{} cannot be quantised: it has {} within {}", name, largest == kInfinity ? "an infinity" : "a NaN",
                 to_string(Box{rect.rows, columns}));
          }
          std::memcpy(to.row(row) + (cell - to.rect.columns.begin) * sizeof(largest), &largest, sizeof(largest));
        }
      });
    }
  };
}

/// The multipliers of the blocks that one patch touches.
struct Multipliers {
  Rect blocks;
  float* values;

  [[nodiscard]] float& at(std::int64_t row, std::int64_t column) const {
    return values[(row - blocks.rows.begin) * blocks.columns.size() + (column - blocks.columns.begin)];
  }

  /// From the `maxima` of those blocks' cells, which are `around`.
  void update(const Cells& cells, const Rect& around, const std::uint16_t* maxima, bool power_of_two) const {
    const std::span<float> all(values, blocks.elements());
    std::ranges::fill(all, 0.0F);
    for (std::int64_t row = around.rows.begin; row < around.rows.end; ++row) {
      for (std::int64_t column = around.columns.begin; column < around.columns.end; ++column) {
        float& largest = at(cells.block_of(0, row), cells.block_of(1, column));
        largest = std::max(largest, fp8::from_bf16(*maxima++));
      }
    }
    for (float& value : all) value = power_of_two ? fp8::power_of_two_multiplier(value) : fp8::multiplier(value);
  }
};

Maker encoder(const Patch& patch, const Multipliers& multipliers) {
  return [=](const Tile& to) {
    for_each_step(to.rect.rows, fp8::kBlock, [&](Interval rows) {
      patch.visit({rows, to.rect.columns}, DType::bf16, [&](const Tile& values) {
        encode_row_of_blocks(values, &multipliers.at(rows.begin / fp8::kBlock, values.rect.columns.begin / fp8::kBlock),
                             to.part(values.rect));
      });
    });
  };
}

Maker inverter(const Multipliers& multipliers) {
  return [=](const Tile& to) {
    for (std::int64_t row = to.rect.rows.begin; row < to.rect.rows.end; ++row) {
      for (std::int64_t column = to.rect.columns.begin; column < to.rect.columns.end; ++column) {
        const float scale = 1 / multipliers.at(row, column);
        std::memcpy(to.row(row) + (column - to.rect.columns.begin) * sizeof(scale), &scale, sizeof(scale));
      }
    }
  };
}

/// A block's scale is sent by whoever has its first element.
Box blocks_that_begin_in(Box box) {
  for (Interval& axis : box) axis = {ceil_div(axis.begin, fp8::kBlock), ceil_div(axis.end, fp8::kBlock)};
  return box;
}

/// An engine has one scale for each block of its own shard, so that must be a block of the matrix too.
void require_whole_blocks(const Tensor& matrix, std::span<const Catalog::Region> regions) {
  std::map<int, std::vector<const Box*>> by_rank;
  for (const Catalog::Region& region : regions) {
    for (const Catalog::Replica& replica : region.replicas) by_rank[replica.rank].push_back(&region.box);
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

struct Surveyed {
  std::string name;
  SharedCells cells;
};

std::vector<Surveyed> survey(Pipeline& pipeline, const Directory& target) {
  Stage stage(pipeline);
  const Catalog targets(target.layout());
  std::set<int> target_forms;
  std::map<int, SharedCells> cells_of_form;
  std::vector<Surveyed> surveyed;
  for (const Stage::Entry& matrix : stage.tensors().entries()) {
    const Tensor& tensor = *matrix.tensor;
    const Stage::Entry* wanted = target.find(tensor.name);
    if (wanted == nullptr || wanted->dtype != DType::f8_e4m3 || !is_castable(matrix.dtype)) continue;
    const std::string scales = fp8::scales_of(tensor).name;
    if (tensor.shape.size() != 2 || wanted->tensor->shape != tensor.shape || !stage.covers(tensor.name) ||
        target.find(scales) == nullptr || stage.tensors().find(scales) != nullptr) {
      continue;
    }
    if (!stage.covers(scales)) fail("the option 'only' has {}, so it needs {} too", tensor.name, scales);
    if (target_forms.insert(targets.form_of(wanted->number)).second) {
      require_whole_blocks(tensor, targets.regions_of(wanted->number));
    }
    SharedCells& cells = cells_of_form[stage.catalog().form_of(matrix.number)];
    if (!cells) cells = std::make_shared<Cells>(tensor.shape, stage.catalog().regions_of(matrix.number));
    stage.make(matrix, {{tensor.name + std::string(kMaximaSuffix), cells->shape()},
                        DType::bf16,
                        {"cells", [&](const Box& box) { return cells->within(box); }},
                        [&](const Patch& patch) { return surveyor(patch, cells, tensor.name); },
                        true});
    surveyed.push_back({tensor.name, cells});
  }
  std::move(stage).finish();
  return surveyed;
}

void encode(Stage& stage, const Surveyed& surveyed, bool power_of_two) {
  const Stage::Entry& matrix = *stage.tensors().find(surveyed.name);
  const SharedCells& cells = surveyed.cells;
  const Stage::Fetched maxima =
      stage.fetch(matrix, *stage.tensors().find(surveyed.name + std::string(kMaximaSuffix)), DType::bf16,
                  {"around", [&](const Box& box) { return cells->around(box); }});

  std::map<Box, Multipliers> known;
  const auto multipliers_of = [&](const Patch& patch) {
    const Box box{patch.rect().rows, patch.rect().columns};
    const auto [entry, is_new] = known.try_emplace(fp8::blocks_of(box));
    if (!is_new) return entry->second;
    const Rect blocks = Rect::of(entry->first);
    entry->second = {blocks, reinterpret_cast<float*>(stage.allocate(blocks.elements() * size_of(DType::f32)).data())};
    stage.after_fetching([multipliers = entry->second, cells, around = Rect::of(cells->around(box)), power_of_two,
                          values = reinterpret_cast<const std::uint16_t*>(maxima(patch))] {
      multipliers.update(*cells, around, values, power_of_two);
    });
    return entry->second;
  };
  stage.drop(matrix);
  stage.make(matrix, {*matrix.tensor, DType::f8_e4m3, same_box(),
                      [&](const Patch& patch) { return encoder(patch, multipliers_of(patch)); }});
  stage.make(matrix,
             {fp8::scales_of(*matrix.tensor), DType::f32, {"scales", blocks_that_begin_in}, [&](const Patch& patch) {
                return inverter(multipliers_of(patch));
              }});
}

}  // namespace

void quantise(Pipeline& pipeline, const Directory& target, bool power_of_two_scales) {
  const std::vector<Surveyed> surveyed = survey(pipeline, target);
  if (surveyed.empty()) return;
  Stage stage(pipeline);
  for (const Surveyed& matrix : surveyed) encode(stage, matrix, power_of_two_scales);
  std::move(stage).finish();
}

}  // namespace reshard::transforms
