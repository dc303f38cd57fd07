#include "backends/devices/cpu/kernels/formula.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include <Eigen/Core>

#include "backends/devices/cpu/kernels/quantize.h"
#include "backends/devices/cpu/reading.h"
#include "interface/digest.h"
#include "interface/quant_scheme.h"
#include "interface/support/small_floats.h"

namespace reshard {
namespace {

constexpr std::array<float, 256> kValues = [] {
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < values.size(); ++code) values[code] = fp8::decode(static_cast<std::uint8_t>(code));
  return values;
}();

Copy copy_into(const Tile& to, const Copy::End& from) {
  return {from,
          {0, to.stride, size_of(to.dtype), 0, to.dtype},
          static_cast<std::int32_t>(to.rect.rows.size()),
          static_cast<std::int32_t>(to.rect.columns.size())};
}

void cast_tile(const Tile& from, const Tile& to) {
  run_copy(copy_into(to, {0, from.stride, size_of(from.dtype), 0, from.dtype}), from.first, to.first, Stores::cached);
}

}  // namespace

Tile FormulaEvaluator::in_place(const Rect& rect, DType dtype) const {
  const Copy::End& held = formula_.held;
  std::byte* const address = input_.address;
  if (address == nullptr || held.dtype != dtype || held.column_stride != size_of(dtype)) return {};
  return {rect, dtype, address + formula_.byte_of(rect.rows.begin, rect.columns.begin), held.row_stride};
}

void FormulaEvaluator::copy_held(const Tile& to) const {
  Copy copy = copy_into(to, formula_.held);
  copy.from.offset = formula_.byte_of(to.rect.rows.begin, to.rect.columns.begin);
  // Only quantising narrows what is held, and it refuses every infinity.
  if (input_.address != nullptr) {
    run_copy(copy, input_.address + copy.from.offset, to.first, Stores::cached);
    return;
  }
  std::array<std::byte, kTileElements * sizeof(float)> scratch;  // NOLINT(*-member-init)
  read_copy(copy, reader_of(input_), to.first, scratch);
}

void FormulaEvaluator::decode(const Tile& to) const {
  std::array<std::byte, kTileElements> scratch;  // NOLINT(*-member-init)
  Tile codes = in_place(to.rect, DType::f8_e4m3);
  if (codes.first == nullptr) copy_held(codes = Tile::packed(to.rect, DType::f8_e4m3, scratch.data()));
  for (std::int64_t row = to.rect.rows.begin; row < to.rect.rows.end; ++row) {
    const auto* code = reinterpret_cast<const std::uint8_t*>(codes.row(row));
    auto* value = reinterpret_cast<float*>(to.row(row));
    for_each_step(to.rect.columns, fp8::kBlock, [&](Interval columns) {
      const float scale = *of_block(formula_.scales, row / fp8::kBlock, columns.begin / fp8::kBlock);
      for (std::int64_t left = columns.size(); left > 0; --left) *value++ = kValues[*code++] * scale;
    });
  }
}

void FormulaEvaluator::add_constant(const Tile& to) const {
  Eigen::Map<Eigen::ArrayXf>(reinterpret_cast<float*>(to.first), to.rect.elements()) += formula_.addend;
  if (formula_.held.dtype == DType::f32) return;
  std::array<std::uint16_t, kTileElements> scratch;  // NOLINT(*-member-init)
  const Tile rounded = Tile::packed(to.rect, formula_.held.dtype, scratch.data());
  cast_tile(to, rounded);
  cast_tile(rounded, to);
}

/// Adds the adapter's change to `kCount` columns from `column` on.
///
/// Eigen's own product orders each sum by the shape of the tile, and the result must not depend on how the matrix is
/// cut.
template <int kCount>
void FormulaEvaluator::add_to_columns(const Tile& to, std::int64_t column) const {
  using Run = Eigen::Array<float, kCount, 1>;
  const Formula::Adapter adapter = formula_.adapter;
  const float* a = operand(adapter.a) + column;
  const float scale = *operand(adapter.scale);
  for (std::int64_t row = to.rect.rows.begin; row < to.rect.rows.end; ++row) {
    const float* b = operand(adapter.b) + (row - formula_.rect.rows.begin) * adapter.rank;
    Run sum = Run::Zero();
    for (std::int64_t step = 0; step < adapter.rank; ++step) {
      sum += b[step] * Eigen::Map<const Run>(a + step * adapter.width);
    }
    Eigen::Map<Run>(reinterpret_cast<float*>(to.row(row)) + (column - to.rect.columns.begin)) += sum * scale;
  }
}

void FormulaEvaluator::add_adapter(const Tile& to) const {
  constexpr int kRun = 32;  // As many sums as stay in registers.
  if (formula_.adapter.rank == 0 || *operand(formula_.adapter.scale) == 0) return;
  std::int64_t column = to.rect.columns.begin;
  for (; column + kRun <= to.rect.columns.end; column += kRun) add_to_columns<kRun>(to, column);
  for (; column < to.rect.columns.end; ++column) add_to_columns<1>(to, column);
}

bool FormulaEvaluator::make_values(const Tile& to) const {
  if (formula_.leaves_values_as_held()) {
    copy_held(to);
    return true;
  }
  std::array<float, kTileElements> scratch;  // NOLINT(*-member-init)
  const Tile wide = Tile::packed(to.rect, DType::f32, scratch.data());
  formula_.scales == Formula::kNone ? copy_held(wide) : decode(wide);
  if (formula_.addend != 0) add_constant(wide);
  add_adapter(wide);
  cast_tile(wide, to);
  const float largest =
      Eigen::Map<const Eigen::ArrayXf>(scratch.data(), to.rect.elements()).abs().maxCoeff<Eigen::PropagateNaN>();
  return stays_finite(std::bit_cast<std::uint32_t>(largest), to.dtype);
}

bool FormulaEvaluator::has_finite_operands(std::int64_t row, std::int64_t column) const {
  const bool is_code = formula_.scales != Formula::kNone;
  float held = 0;
  std::uint8_t code = 0;
  const Rect element{{row, row + 1}, {column, column + 1}};
  copy_held(is_code ? Tile::packed(element, DType::f8_e4m3, &code) : Tile::packed(element, DType::f32, &held));
  bool is_finite = std::isfinite(is_code ? kValues[code] : held);
  if (is_code) is_finite &= std::isfinite(*of_block(formula_.scales, row / fp8::kBlock, column / fp8::kBlock));

  const Formula::Adapter& adapter = formula_.adapter;
  if (adapter.rank == 0 || *operand(adapter.scale) == 0) return is_finite;
  for (std::int64_t step = 0; step < adapter.rank; ++step) {
    is_finite &= std::isfinite(operand(adapter.b)[(row - formula_.rect.rows.begin) * adapter.rank + step]) &&
                 std::isfinite(operand(adapter.a)[step * adapter.width + column]);
  }
  return is_finite && std::isfinite(*operand(adapter.scale));
}

void FormulaEvaluator::refuse_overflow(const Tile& made) const {
  const std::int64_t size = size_of(made.dtype);
  for (std::int64_t row = made.rect.rows.begin; row < made.rect.rows.end; ++row) {
    for (std::int64_t column = made.rect.columns.begin; column < made.rect.columns.end; ++column) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, made.row(row) + (column - made.rect.columns.begin) * size, size);
      if (stays_finite(digest::word_of(made.dtype, bits)) || !has_finite_operands(row, column)) continue;
      throw InputError(describe_overflow(buffer_.tensor, {row, column}, made.dtype));
    }
  }
}

/// Calls `use` with tiles of the values that make up `rect`. They are to be read only.
template <class Use>
void FormulaEvaluator::visit_as_bf16(const Rect& rect, Use use) const {
  if (const Tile held = in_place(rect, DType::bf16); held.first != nullptr && formula_.leaves_values_as_held()) {
    return use(held);
  }
  std::array<std::uint16_t, kTileElements> scratch;  // NOLINT(*-member-init)
  for_each_tile(rect, [&](const Rect& some) {
    const Tile values = Tile::packed(some, DType::bf16, scratch.data());
    make_values(values);
    use(values);
  });
}

void FormulaEvaluator::make_codes(const Tile& to, Stores stores, CopyDigester& digester) const {
  for_each_step(to.rect.rows, fp8::kBlock, [&](Interval rows) {
    visit_as_bf16({rows, to.rect.columns}, [&](const Tile& values) {
      const float* multipliers =
          of_block(formula_.multipliers, rows.begin / fp8::kBlock, values.rect.columns.begin / fp8::kBlock);
      encode_row_of_blocks(values, multipliers, to.part(values.rect), stores, digester);
    });
  });
}

void FormulaEvaluator::make_scales(const Tile& to) const {
  for (std::int64_t row = to.rect.rows.begin; row < to.rect.rows.end; ++row) {
    for (std::int64_t column = to.rect.columns.begin; column < to.rect.columns.end; ++column) {
      const float scale = 1 / *of_block(formula_.multipliers, row, column);
      std::memcpy(to.row(row) + (column - to.rect.columns.begin) * sizeof(scale), &scale, sizeof(scale));
    }
  }
}

void FormulaEvaluator::make(const Tile& to, Stores stores, CopyDigester& digester) const {
  if (formula_.result == Formula::Result::codes) return make_codes(to, stores, digester);
  for_each_tile(to.rect, [&](const Rect& rect) {
    const Tile part = to.part(rect);
    if (formula_.result == Formula::Result::scales) {
      make_scales(part);
    } else if (!make_values(part)) {
      refuse_overflow(part);
    }
    for (std::int64_t row = rect.rows.begin; row < rect.rows.end; ++row) {
      digester.add(part.row(row), rect.columns.size() * size_of(to.dtype));
    }
  });
}

void FormulaEvaluator::find_maxima(std::int64_t row) const {
  constexpr std::int64_t kBlocksAtOnce = 64;
  std::array<std::uint16_t, kBlocksAtOnce * fp8::kBlock> of_column;  // NOLINT(*-member-init)
  const Rect& blocks = formula_.blocks;
  auto* maxima = reinterpret_cast<std::uint16_t*>(buffer_.workspace + formula_.maxima) +
                 blocks.number_of(row, blocks.columns.begin);
  const Interval rows = intersect(formula_.rect.rows, {row * fp8::kBlock, (row + 1) * fp8::kBlock});
  for_each_step(formula_.rect.columns, kBlocksAtOnce * fp8::kBlock, [&](Interval columns) {
    const Rect rect{rows, columns};
    const auto at = [&](std::int64_t column) { return of_column.data() + (column - rect.columns.begin); };
    std::fill(at(rect.columns.begin), at(rect.columns.end), 0);
    visit_as_bf16(rect, [&](const Tile& values) { raise_to_column_maxima(values, at(values.rect.columns.begin)); });
    for_each_step(rect.columns, fp8::kBlock, [&](Interval in_block) {
      std::uint16_t largest = 0;
      for (const std::uint16_t value : std::span(at(in_block.begin), in_block.size()))
        largest = std::max(largest, value);
      *maxima++ = largest;
    });
  });
}

}  // namespace reshard
