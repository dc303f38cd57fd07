#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <reshard/sink.h>

#include "interface/quant_scheme.h"
#include "resharder/transforms/exchange.h"

// The edges of a matrix's blocks and of its slices cut it into *cells*, each of which lies in one block and one slice.
// A rank gives each of its cells the largest magnitude that its slice has in that block. Those are a small tensor that
// is sharded like the matrix, and its process fetches the others of the blocks that it touches. So only the maxima of
// blocks that straddle slices ever travel.

namespace reshard {

class Cells;

/// What the host does in the workspace, in each update, to get from the maxima of slices to the multipliers of blocks.
class BlockMaxima {
 public:
  /// Comes after Device::find_maxima(), and before the exchange. Throws InputError, naming the matrix and the block,
  /// for a value that is not finite.
  void fill_cells(Memory workspace) const;
  /// Comes after the exchange.
  void set_multipliers(Memory workspace) const;

 private:
  friend class BlockMaximaBuilder;

  /// Some cells that lie row-major in the workspace, and a number for each of the blocks that they are in.
  struct CellsAndBlocks {
    std::shared_ptr<const Cells> grid;
    Rect cells;
    Rect blocks;
    std::int64_t of_cells = 0;
    std::int64_t of_blocks = 0;
  };

  struct LocalSlice {
    std::string matrix;
    Rect rect;
    CellsAndBlocks maxima;
  };

  void require_finite(const LocalSlice& slice, Memory workspace) const;

  const QuantScheme* scheme_ = nullptr;
  bool power_of_two_scales_ = false;
  std::vector<LocalSlice> slices_;
  std::vector<CellsAndBlocks> multipliers_;  ///< With all the cells of their blocks, as they are fetched.
};

/// Plans that, and the exchange. Every process makes the same calls, whatever ranks it has.
class BlockMaximaBuilder {
 public:
  /// Keeps references to all.
  BlockMaximaBuilder(const SourceRanks& source, WorkspaceAllocator& workspace, const QuantScheme& scheme,
                     bool power_of_two_scales);

  /// Gives places for their maxima and multipliers to the formulas of the matrix's buffers in this process, which are
  /// in the order of DerivedLayoutBuilder::add().
  void add(int matrix, std::span<ComputedBuffer> codes, std::span<ComputedBuffer> scales);
  [[nodiscard]] bool is_empty() const { return exchange_.is_empty(); }

  [[nodiscard]] std::pair<BlockMaxima, Exchange> build() &&;

 private:
  const SourceRanks& source_;
  WorkspaceAllocator& workspace_;
  BlockMaxima maxima_;
  std::map<int, std::shared_ptr<const Cells>> cells_of_form_;
  DerivedLayoutBuilder cells_layout_;
  std::map<std::pair<int, int>, Exchange::Place> places_;  ///< Of its buffers, by rank and row.
  ExchangeBuilder exchange_;
};

}  // namespace reshard
