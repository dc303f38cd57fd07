#include "backends/devices/cpu/computed_buffer.h"

#include <tuple>

#include "backends/devices/cpu/kernels/formula.h"
#include "backends/devices/cpu/reading.h"
#include "interface/layout/geometry.h"

namespace reshard {
namespace {

/// Works out parts of a computed buffer.
struct BufferEvaluator {
  const ComputedBuffer& buffer;
  const Location& input;
  Stores stores;
  CopyDigester& digester;

  void fill(const Formula& formula, const Tile& to) const {
    FormulaEvaluator(formula, buffer, input).make(to, stores, digester);
  }

  /// The formula that makes the buffer's byte at `offset`, and the row and column of that element.
  [[nodiscard]] std::tuple<const Formula&, std::int64_t, std::int64_t> locate(std::int64_t offset) const {
    std::int64_t number = offset / size_of(buffer.dtype);
    auto formula = buffer.formulas.begin();
    for (; number >= formula->rect.elements(); ++formula) number -= formula->rect.elements();
    const auto [rows, columns] = formula->rect;
    return {*formula, rows.begin + number / columns.size(), columns.begin + number % columns.size()};
  }

  /// The buffer's bytes from `offset` on. Of each formula, those are a row's tail, whole rows, and a row's head.
  void operator()(std::int64_t offset, std::span<std::byte> into) const {
    const std::int64_t size = size_of(buffer.dtype);
    for (std::int64_t done = 0; done < std::ssize(into);) {
      const auto [formula, row, column] = locate(offset + done);
      const std::int64_t wanted = (std::ssize(into) - done) / size;
      const Interval columns = intersect({column, column + wanted}, formula.rect.columns);
      const std::int64_t height = columns == formula.rect.columns ? wanted / columns.size() : 1;
      const Rect rect{intersect({row, row + height}, formula.rect.rows), columns};
      fill(formula, Tile::packed(rect, buffer.dtype, &into[done]));
      done += rect.elements() * size;
    }
  }

  /// For a copy with no cast and no gaps within a row. Most are a box of one formula.
  void fill_rows(const Copy& copy, std::byte* to) const {
    const std::int64_t size = size_of(buffer.dtype);
    const auto [formula, top, left] = locate(copy.from.offset);
    const auto [rows, columns] = formula.rect;
    const Rect rect{{top, top + copy.rows}, {left, left + copy.columns}};
    if (copy.from.row_stride == columns.size() * size && rect.rows.end <= rows.end && rect.columns.end <= columns.end) {
      return fill(formula, {rect, buffer.dtype, to, copy.to.row_stride});
    }
    for (std::int64_t row = 0; row < copy.rows; ++row) {
      (*this)(copy.from.offset + row * copy.from.row_stride,
              std::span(to + row * copy.to.row_stride, copy.columns * size));
    }
  }
};

}  // namespace

std::optional<Overflow> compute_copy(const Copy& copy, const Batch& batch, std::span<std::byte> scratch, Stores stores,
                                     DigestAccumulator& accumulator) {
  const ComputedBuffer& buffer = *batch.buffers[copy.from.buffer].computed;
  const Location& input = batch.buffers[buffer.input];
  std::byte* const to = batch.address_of(copy.to);
  const std::int64_t size = size_of(buffer.dtype);
  if (to != nullptr && copy.to.dtype == buffer.dtype && copy.from.column_stride == size &&
      copy.to.column_stride == size) {
    CopyDigester digester(copy, accumulator);
    BufferEvaluator{buffer, input, stores, digester}.fill_rows(copy, to);
    return std::nullopt;
  }
  // Here it is the copy out of the scratch memory that digests.
  const Copy undigested;
  CopyDigester idle(undigested, accumulator);
  return read_copy(copy, BufferEvaluator{buffer, input, Stores::cached, idle}, to, scratch, batch.partials);
}

void find_some_maxima(std::span<const Location> buffers, std::atomic<std::int64_t>& next) {
  std::int64_t taken = next++;
  std::int64_t first = 0;
  for (const Location& location : buffers) {
    if (location.computed == nullptr || !location.computed->has_codes()) continue;
    for (const Formula& formula : location.computed->formulas) {
      const FormulaEvaluator evaluator(formula, *location.computed, buffers[location.computed->input]);
      const Interval rows = formula.blocks.rows;
      for (; taken < first + rows.size(); taken = next++) evaluator.find_maxima(rows.begin + taken - first);
      first += rows.size();
    }
  }
}

}  // namespace reshard
