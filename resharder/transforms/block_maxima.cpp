#include "resharder/transforms/block_maxima.h"

#include <algorithm>
#include <array>
#include <set>

#include "interface/support/fail.h"

namespace reshard {
namespace {

constexpr std::uint16_t kInfiniteBf16 = 0x7f80;

template <class T>
T* array_at(Memory workspace, std::int64_t first) {
  return reinterpret_cast<T*>(workspace.data() + first);
}

}  // namespace

/// The cells of the matrices that are held in one way.
class Cells {
 public:
  Cells(const QuantScheme& scheme, const Shape& shape, std::span<const TensorIndex::Region> regions) : scheme_(scheme) {
    for (std::size_t axis = 0; axis < edges_.size(); ++axis) {
      std::set<std::int64_t> edges{shape[axis]};
      for (std::int64_t edge = 0; edge < shape[axis]; edge += scheme.block[axis]) edges.insert(edge);
      for (const TensorIndex::Region& region : regions) edges.insert({region.box[axis].begin, region.box[axis].end});
      edges_[axis].assign(edges.begin(), edges.end());
      for (const std::int64_t edge : edges) blocks_[axis].push_back(edge / scheme.block[axis]);
    }
  }

  [[nodiscard]] Shape shape() const { return {std::ssize(edges_[0]) - 1, std::ssize(edges_[1]) - 1}; }

  /// Calls `visit` for each of some `cells`, row-major, with the number of its block among `blocks`.
  template <class Visit>
  void for_each(const Rect& cells, const Rect& blocks, Visit visit) const {
    for (std::int64_t row = cells.rows.begin; row < cells.rows.end; ++row) {
      for (std::int64_t column = cells.columns.begin; column < cells.columns.end; ++column) {
        visit(blocks.number_of(blocks_[0][row], blocks_[1][column]));
      }
    }
  }

  /// The cells of a slice.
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

  /// The cells of the blocks that a slice touches.
  [[nodiscard]] Box around(const Box& box) const { return within(scheme_.elements_of(scheme_.blocks_of(box))); }

 private:
  const QuantScheme& scheme_;
  std::array<std::vector<std::int64_t>, 2> edges_;
  std::array<std::vector<std::int64_t>, 2> blocks_;  ///< That each row and each column of cells is in.
};

void BlockMaxima::fill_cells(Memory workspace) const {
  for (const LocalSlice& slice : slices_) {
    require_finite(slice, workspace);
    const auto* of_blocks = array_at<std::uint16_t>(workspace, slice.maxima.of_blocks);
    auto* next = array_at<std::uint16_t>(workspace, slice.maxima.of_cells);
    slice.maxima.grid->for_each(slice.maxima.cells, slice.maxima.blocks,
                                [&](std::int64_t block) { *next++ = of_blocks[block]; });
  }
}

void BlockMaxima::set_multipliers(Memory workspace) const {
  const auto multiplier_for = power_of_two_scales_ ? scheme_->power_of_two_multiplier : scheme_->multiplier;
  for (const auto& [grid, cells, blocks, of_cells, of_blocks] : multipliers_) {
    const std::span values(array_at<float>(workspace, of_blocks), blocks.elements());
    std::ranges::fill(values, 0.0F);
    const auto* next = array_at<std::uint16_t>(workspace, of_cells);
    grid->for_each(cells, blocks,
                   [&](std::int64_t block) { values[block] = std::max(values[block], fp8::from_bf16(*next++)); });
    for (float& value : values) value = multiplier_for(value);
  }
}

void BlockMaxima::require_finite(const LocalSlice& slice, Memory workspace) const {
  const Rect& blocks = slice.maxima.blocks;
  const std::span maxima(array_at<std::uint16_t>(workspace, slice.maxima.of_blocks), blocks.elements());
  const auto found = std::ranges::find_if(maxima, [](std::uint16_t largest) { return largest >= kInfiniteBf16; });
  if (found == maxima.end()) return;
  const std::int64_t row = blocks.rows.begin + (found - maxima.begin()) / blocks.columns.size();
  const std::int64_t column = blocks.columns.begin + (found - maxima.begin()) % blocks.columns.size();
  const Box block = scheme_->elements_of({{row, row + 1}, {column, column + 1}});
  fail("{} cannot be quantised: it has {} within {}", slice.matrix, *found == kInfiniteBf16 ? "an infinity" : "a NaN",
       to_string(intersect(block, slice.rect.box()).value()));
}

BlockMaximaBuilder::BlockMaximaBuilder(const SourceRanks& source, WorkspaceAllocator& workspace,
                                       const QuantScheme& scheme, bool power_of_two_scales)
    : source_(source), workspace_(workspace), cells_layout_(source), exchange_(source, workspace) {
  maxima_.scheme_ = &scheme;
  maxima_.power_of_two_scales_ = power_of_two_scales;
}

void BlockMaximaBuilder::add(int matrix, std::span<ComputedBuffer> codes, std::span<ComputedBuffer> scales) {
  const Tensor& tensor = source_.tensor(matrix);
  std::shared_ptr<const Cells>& grid = cells_of_form_[source_.index.form_of(matrix)];
  if (!grid) grid = std::make_shared<Cells>(*maxima_.scheme_, tensor.shape, source_.index.regions_of(matrix));
  const Tensor of_cells{tensor.name + " (maxima)", grid->shape()};
  const BoxMap within{"within", [&](const Box& box) { return grid->within(box); }};
  const BoxMap around{"around", [&](const Box& box) { return grid->around(box); }};
  const auto rows = cells_layout_.add(matrix, of_cells, DType::bf16, within);
  const ExchangeBuilder::Fetched fetched = exchange_.fetch(matrix, of_cells, DType::bf16, around);

  std::map<Box, std::int64_t> multipliers;  // By their blocks.
  for (std::size_t index = 0; index < rows.size(); ++index) {
    std::int64_t cells_in_row = 0;
    for (const Slice* slice : rows[index].slices) cells_in_row += element_count(grid->within(slice->box));
    std::int64_t next_cell = workspace_.reserve(cells_in_row, DType::bf16);
    places_[{rows[index].rank, rows[index].row}] = {next_cell};

    for (Formula& formula : codes[index].formulas) {
      const Box box = formula.rect.box();
      const Rect cells = Rect::of(grid->within(box));
      formula.maxima = workspace_.reserve(formula.blocks.elements(), DType::bf16);
      maxima_.slices_.push_back({tensor.name, formula.rect, {grid, cells, formula.blocks, next_cell, formula.maxima}});
      next_cell += cells.elements() * size_of(DType::bf16);

      const auto [entry, is_new] = multipliers.try_emplace(formula.blocks.box());
      if (is_new) {
        entry->second = workspace_.reserve(formula.blocks.elements(), DType::f32);
        maxima_.multipliers_.push_back(
            {grid, Rect::of(grid->around(box)), formula.blocks, fetched(box), entry->second});
      }
      formula.multipliers = entry->second;
    }
  }
  for (ComputedBuffer& buffer : scales) {
    for (Formula& formula : buffer.formulas) formula.multipliers = multipliers.at(formula.blocks.box());
  }
}

std::pair<BlockMaxima, Exchange> BlockMaximaBuilder::build() && {
  Layout layout = std::move(cells_layout_).build();
  const LocalRanks ranks(layout, source_.placement.source_process, source_.process, 0);
  std::vector<Exchange::Place> places(ranks.end_number());
  for (const auto& [row, place] : places_) places[ranks.number(row.first, row.second)] = place;
  return {std::move(maxima_), std::move(exchange_).build(std::move(layout), std::move(places))};
}

}  // namespace reshard
