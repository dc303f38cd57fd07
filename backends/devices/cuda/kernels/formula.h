#pragma once

#include "backends/devices/cuda/kernels/quantize.h"
#include "interface/formula.h"
#include "interface/quant_scheme.h"

// The kernels that follow formulas, on a Machine as in host_device.h. They give the CPU's bits only if the compiler
// fuses no multiplication with an addition, and divides as IEEE says.

namespace reshard::cuda {

/// So many neighbours in a row are worked out together, if the first one's column is a multiple of it.
constexpr int kNeighbors = 8;

/// Works out `kCount` neighbours at a time, which lie in one block: kNeighbors, or just one.
template <class Machine>
class FormulaEvaluator {
 public:
  RESHARD_HOST_DEVICE FormulaEvaluator(Machine& machine, const PlacedFormula& placed)
      : machine_(machine), placed_(placed), formula_(placed.formula) {}

  /// The last of `count` formulas from `list` on whose `kFirst` is at most `number`.
  template <std::int64_t PlacedFormula::*kFirst>
  RESHARD_HOST_DEVICE static const PlacedFormula& find(Machine& machine, Address list, std::int64_t count,
                                                       std::int64_t number) {
    const auto at = [&](std::int64_t index) -> const PlacedFormula& {
      return machine.template at<PlacedFormula>(list + index * sizeof(PlacedFormula));
    };
    std::int64_t first = 0;
    for (std::int64_t last = count - 1; first < last;) {
      const std::int64_t middle = (first + last + 1) / 2;
      if (at(middle).*kFirst <= number) {
        first = middle;
      } else {
        last = middle - 1;
      }
    }
    return at(first);
  }

  template <int kCount>
  [[nodiscard]] RESHARD_HOST_DEVICE Floats<kCount> values(std::int64_t row, std::int64_t column) const {
    Floats<kCount> some = held<kCount>(placed_.buffer + formula_.byte_of(row, column));
    if (formula_.addend != 0) add_constant(some);
    if (formula_.scales != Formula::kNone) {
      const float scale = of_block(formula_.scales, row / fp8::kBlock, column / fp8::kBlock);
      RESHARD_UNROLLED
      for (float& value : some.values) value *= scale;
    }
    if (formula_.adapter.rank > 0) add_adapter(some, row, column);
    return some;
  }

  /// The first is the lowest byte.
  template <int kCount>
  [[nodiscard]] RESHARD_HOST_DEVICE std::uint64_t codes(std::int64_t row, std::int64_t column) const {
    const Floats<kCount> some = values<kCount>(row, column);
    const float multiplier = of_block(formula_.multipliers, row / fp8::kBlock, column / fp8::kBlock);
    return encode_e4m3(machine_, some, multiplier);
  }

  [[nodiscard]] RESHARD_HOST_DEVICE float scale(std::int64_t row, std::int64_t column) const {
    return 1 / of_block(formula_.multipliers, row, column);
  }

  [[nodiscard]] RESHARD_HOST_DEVICE bool has_finite_operands(std::int64_t row, std::int64_t column) const {
    const auto is_finite = [](float value) { return stays_finite(std::bit_cast<std::uint32_t>(value)); };
    if (!is_finite(held<1>(placed_.buffer + formula_.byte_of(row, column)).values[0])) return false;
    if (formula_.scales != Formula::kNone &&
        !is_finite(of_block(formula_.scales, row / fp8::kBlock, column / fp8::kBlock))) {
      return false;
    }
    const Formula::Adapter& adapter = formula_.adapter;
    if (adapter.rank == 0 || operand(adapter.scale, 0) == 0) return true;
    RESHARD_NOT_UNROLLED
    for (std::int64_t step = 0; step < adapter.rank; ++step) {
      if (!is_finite(operand(adapter.b, (row - formula_.rect.rows.begin) * adapter.rank + step))) return false;
      if (!is_finite(operand(adapter.a, step * adapter.width + column))) return false;
    }
    return is_finite(operand(adapter.scale, 0));
  }

 private:
  [[nodiscard]] RESHARD_HOST_DEVICE float operand(std::int64_t first, std::int64_t index) const {
    return machine_.template at<float>(placed_.workspace + first + index * sizeof(float));
  }

  [[nodiscard]] RESHARD_HOST_DEVICE float of_block(std::int64_t first, std::int64_t row, std::int64_t column) const {
    return operand(first, formula_.blocks.number_of(row, column));
  }

  template <int kCount, DType kType, int kBytes>
  [[nodiscard]] RESHARD_HOST_DEVICE Floats<kCount> read(Address address, std::int64_t stride) const {
    constexpr int kAll = kCount * kBytes;
    Floats<kCount> some{};
    if (kCount == kNeighbors && stride == kBytes && address % (kAll < kVectorBytes ? kAll : kVectorBytes) == 0) {
      Vector in[(kAll + kVectorBytes - 1) / kVectorBytes] = {};
      if constexpr (kAll < kVectorBytes) {
        const std::uint64_t bytes = machine_.template at<std::uint64_t>(address);
        in[0] = {{static_cast<std::uint32_t>(bytes), static_cast<std::uint32_t>(bytes >> 32)}};
      } else {
        RESHARD_UNROLLED
        for (std::uint32_t part = 0; part < kAll / kVectorBytes; ++part) {
          in[part] = machine_.template at<Vector>(address + std::uint64_t{part} * kVectorBytes);
        }
      }
      RESHARD_UNROLLED
      for (int index = 0; index < kCount; ++index) {
        some.values[index] = std::bit_cast<float>(widen(kType, element_of<kBytes>(in, index)));
      }
    } else {
      // Each is shifted in from the end, since registers cannot be indexed.
      RESHARD_NOT_UNROLLED
      for (int left = kCount; left > 0; --left, address += stride) {
        RESHARD_UNROLLED
        for (int index = 1; index < kCount; ++index) some.values[index - 1] = some.values[index];
        some.values[kCount - 1] = std::bit_cast<float>(widen(kType, load(machine_, address, kBytes)));
      }
    }
    return some;
  }

  template <int kCount>
  [[nodiscard]] RESHARD_HOST_DEVICE Floats<kCount> held(Address address) const {
    const Copy::End& end = formula_.held;
    if (end.dtype == DType::bf16) return read<kCount, DType::bf16, 2>(address, end.column_stride);
    if (end.dtype == DType::f32) return read<kCount, DType::f32, 4>(address, end.column_stride);
    if (end.dtype == DType::f16) return read<kCount, DType::f16, 2>(address, end.column_stride);
    return read<kCount, DType::f8_e4m3, 1>(address, end.column_stride);
  }

  template <int kCount>
  RESHARD_HOST_DEVICE void add_constant(Floats<kCount>& some) const {
    const DType dtype = formula_.held.dtype;
    // One copy of the casts keeps the kernel small. Each value is shifted in from the end, as in read().
    RESHARD_NOT_UNROLLED
    for (int left = kCount; left > 0; --left) {
      const auto sum = std::bit_cast<std::uint32_t>(some.values[0] + formula_.addend);
      RESHARD_UNROLLED
      for (int index = 1; index < kCount; ++index) some.values[index - 1] = some.values[index];
      some.values[kCount - 1] = std::bit_cast<float>(widen(dtype, cast(machine_, DType::f32, dtype, sum)));
    }
  }

  template <int kCount>
  RESHARD_HOST_DEVICE void add_adapter(Floats<kCount>& some, std::int64_t row, std::int64_t column) const {
    const Formula::Adapter& adapter = formula_.adapter;
    const float scale = operand(adapter.scale, 0);
    if (scale == 0) return;
    Floats<kCount> sums{};
    RESHARD_NOT_UNROLLED
    for (std::int64_t step = 0; step < adapter.rank; ++step) {
      const float b = operand(adapter.b, (row - formula_.rect.rows.begin) * adapter.rank + step);
      const Floats<kCount> a = read<kCount, DType::f32, sizeof(float)>(
          placed_.workspace + adapter.a + (step * adapter.width + column) * sizeof(float), sizeof(float));
      RESHARD_UNROLLED
      for (int index = 0; index < kCount; ++index) sums.values[index] += b * a.values[index];
    }
    RESHARD_UNROLLED
    for (int index = 0; index < kCount; ++index) some.values[index] += sums.values[index] * scale;
  }

  Machine& machine_;
  const PlacedFormula& placed_;
  const Formula& formula_;
};

/// Runs the entries that a Worker leaves out: those whose source is made by formulas.
template <class Machine>
class FormulaWorker : public Worker<Machine> {
 public:
  using Worker<Machine>::Worker;

  RESHARD_HOST_DEVICE void run(std::uint32_t tile, std::uint32_t thread) {
    this->for_each_run(tile, thread, [&](const Entry& entry, Run& run) {
      if (!is_made(run.from)) return;
      RESHARD_NOT_UNROLLED
      for (std::uint32_t unit = run.first; unit < run.stop; unit += kWarp) {
        const std::int64_t row = entry.per_row.divide(unit);
        const std::int64_t first = (unit - row * entry.row_units) * unit_elements(entry.to_bytes);
        check_operands(entry, run, row, first, make_unit(entry, run, row, first));
      }
    });
  }

 private:
  using Run = typename Worker<Machine>::Run;

  /// An element of a formula's result.
  struct Spot {
    const PlacedFormula* placed;
    std::int64_t row;
    std::int64_t column;
  };

  [[nodiscard]] RESHARD_HOST_DEVICE Spot spot_of(const Entry& entry, const Run& run, std::int64_t row,
                                                 std::int64_t column) const {
    const Copy::End& from = entry.copy.from;
    // Elements have 1, 2 or 4 bytes.
    const std::int64_t element = (from.offset + this->offset_of(from, row, column)) >> entry.from_bytes / 2;
    const Address list = run.from - from.offset - kMade;
    const PlacedFormula& placed = FormulaEvaluator<Machine>::template find<&PlacedFormula::first_element>(
        this->machine_, list, this->machine_.template at<PlacedFormula>(list).count, element);
    const Rect& rect = placed.formula.rect;
    const std::int64_t number = element - placed.first_element;
    return {&placed, rect.rows.begin + number / rect.columns.size(), rect.columns.begin + number % rect.columns.size()};
  }

  /// A bit for each element of a unit, which is set if that is a value, and not finite.
  using Marks = std::uint32_t;

  /// A marked element has overflowed, unless it was made from an infinity or a NaN.
  RESHARD_HOST_DEVICE void check_operands(const Entry& entry, const Run& run, std::int64_t row, std::int64_t column,
                                          Marks marks) const {
    RESHARD_NOT_UNROLLED
    for (; marks != 0; marks >>= 1, ++column) {
      if ((marks & 1) == 0) continue;
      const Spot spot = spot_of(entry, run, row, column);
      if (FormulaEvaluator<Machine>(this->machine_, *spot.placed).has_finite_operands(spot.row, spot.column)) {
        this->report_overflow(entry.copy, row, column);
      }
    }
  }

  RESHARD_HOST_DEVICE Marks make_unit(const Entry& entry, Run& run, std::int64_t row, std::int64_t first) const {
    const std::int64_t elements = unit_elements(entry.to_bytes);
    const Spot spot = spot_of(entry, run, row, first);
    const Formula& formula = spot.placed->formula;
    if (entry.in_vectors && run.to % kVectorBytes == 0 && formula.result != Formula::Result::scales &&
        spot.column % kNeighbors == 0 && spot.column + elements <= formula.rect.columns.end) {
      return make_vectors(entry.copy, run, row, first, spot);
    }
    const std::int64_t end = std::min<std::int64_t>(first + elements, entry.copy.columns);
    Marks marks = 0;
    RESHARD_NOT_UNROLLED
    for (std::int64_t column = first; column < end; ++column) {
      const std::uint64_t made = make_one(entry.copy.from.dtype, spot_of(entry, run, row, column));
      this->put_element(entry, run, row, column, made);
      if (formula.result != Formula::Result::values) continue;
      marks |= Marks{!stays_finite(widen(entry.copy.from.dtype, made), entry.copy.to.dtype)} << (column - first);
    }
    return marks;
  }

  [[nodiscard]] RESHARD_HOST_DEVICE std::uint64_t make_one(DType dtype, const Spot& spot) const {
    const FormulaEvaluator<Machine> evaluator(this->machine_, *spot.placed);
    const Formula::Result result = spot.placed->formula.result;
    if (result == Formula::Result::codes) return evaluator.template codes<1>(spot.row, spot.column);
    if (result == Formula::Result::scales) return std::bit_cast<std::uint32_t>(evaluator.scale(spot.row, spot.column));
    return narrowed(dtype, evaluator.template values<1>(spot.row, spot.column).values[0]);
  }

  /// Values are made as bf16 or as fp32.
  [[nodiscard]] RESHARD_HOST_DEVICE std::uint32_t narrowed(DType dtype, float value) const {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return dtype == DType::f32 ? bits : static_cast<std::uint32_t>(cast(this->machine_, DType::f32, DType::bf16, bits));
  }

  RESHARD_HOST_DEVICE Marks make_vectors(const Copy& copy, Run& run, std::int64_t row, std::int64_t column,
                                         const Spot& spot) const {
    const FormulaEvaluator<Machine> evaluator(this->machine_, *spot.placed);
    if (spot.placed->formula.result == Formula::Result::codes) {
      Vector out{};
      RESHARD_NOT_UNROLLED
      for (int half = 0; half < 2; ++half) {
        const std::uint64_t codes = evaluator.template codes<kNeighbors>(spot.row, spot.column + half * kNeighbors);
        out = {
            {out.words[2], out.words[3], static_cast<std::uint32_t>(codes), static_cast<std::uint32_t>(codes >> 32)}};
      }
      put_unit<DType::f8_e4m3, 1>(copy, run, row, column, &out);
      return 0;
    }
    const Floats<kNeighbors> made = evaluator.template values<kNeighbors>(spot.row, spot.column);
    if (copy.to.dtype == DType::bf16) return put_values<DType::bf16, 2>(copy, run, row, column, made);
    if (copy.to.dtype == DType::f16) return put_values<DType::f16, 2>(copy, run, row, column, made);
    return put_values<DType::f32, 4>(copy, run, row, column, made);
  }

  template <DType kType, int kBytes>
  RESHARD_HOST_DEVICE Marks put_values(const Copy& copy, Run& run, std::int64_t row, std::int64_t column,
                                       const Floats<kNeighbors>& made) const {
    Vector out[kNeighbors * kBytes / kVectorBytes] = {};
    Marks marks = 0;
    RESHARD_UNROLLED
    for (int index = 0; index < kNeighbors; ++index) {
      const std::uint32_t word = narrowed(copy.from.dtype, made.values[index])
                                 << (copy.from.dtype == DType::f32 ? 0 : 16);
      marks |= Marks{!stays_finite(word, kType)} << index;
      const int byte = index * kBytes;
      out[byte / 16].words[byte / 4 % 4] |= static_cast<std::uint32_t>(cast(this->machine_, DType::f32, kType, word))
                                            << (byte % 4 * 8);
    }
    put_unit<kType, kBytes>(copy, run, row, column, out);
    return marks;
  }

  template <DType kType, int kBytes>
  RESHARD_HOST_DEVICE void put_unit(const Copy& copy, Run& run, std::int64_t row, std::int64_t column,
                                    const Vector* unit) const {
    RESHARD_UNROLLED
    for (std::uint32_t part = 0; part < unit_elements(kBytes) * kBytes / kVectorBytes; ++part) {
      if (run.to != 0)
        this->template at<Vector>(run.to + row * copy.to.row_stride + column * kBytes, part) = unit[part];
    }
    if (!run.is_digested) return;
    const std::uint64_t position = copy.place.position + row * copy.place.row_stride + column;
    run.sum += digest::multiplier(run.key, static_cast<std::int64_t>(position / digest::kBlock)) *
               this->template sum_in_block<kType, kBytes>(position % digest::kBlock, unit);
    run.elements += unit_elements(kBytes);
  }
};

/// Finds the largest magnitude in one block of one formula. `shared` has room for kThreads, and is the block's own.
template <class Machine>
RESHARD_HOST_DEVICE void amax_block(Machine& machine, const AmaxLaunch& launch, std::uint32_t number,
                                    std::uint32_t* shared) {
  constexpr std::int64_t kThreadsInRow = fp8::kBlock / kNeighbors;
  const PlacedFormula& placed = FormulaEvaluator<Machine>::template find<&PlacedFormula::first_maximum>(
      machine, launch.formulas, launch.count, number);
  if (placed.buffer == 0) return;
  const Rect& rect = placed.formula.rect;
  const Rect& blocks = placed.formula.blocks;
  const std::int64_t own = number - placed.first_maximum;
  const std::int64_t top = (blocks.rows.begin + own / blocks.columns.size()) * fp8::kBlock;
  const std::int64_t left = (blocks.columns.begin + own % blocks.columns.size()) * fp8::kBlock;

  machine.each_thread([&](std::uint32_t thread) {
    const FormulaEvaluator<Machine> evaluator(machine, placed);
    const std::int64_t mine = left + thread % kThreadsInRow * kNeighbors;
    const Interval columns{std::max(mine, rect.columns.begin), std::min(mine + kNeighbors, rect.columns.end)};
    const std::int64_t bottom = std::min(top + fp8::kBlock, rect.rows.end);
    std::uint32_t most = 0;
    RESHARD_NOT_UNROLLED
    for (std::int64_t row = std::max(top, rect.rows.begin) + thread / kThreadsInRow; row < bottom;
         row += kThreads / kThreadsInRow) {
      if (columns.size() == kNeighbors) {
        most = std::max(most, largest_magnitude(machine, evaluator.template values<kNeighbors>(row, mine)));
        continue;
      }
      RESHARD_NOT_UNROLLED
      for (std::int64_t column = columns.begin; column < columns.end; ++column) {
        most = std::max(most, largest_magnitude(machine, evaluator.template values<1>(row, column)));
      }
    }
    shared[thread] = most;
  });
  RESHARD_NOT_UNROLLED
  for (std::uint32_t width = kThreads / 2; width > 0; width /= 2) {
    machine.each_thread([&](std::uint32_t thread) {
      if (thread >= width) return;
      shared[thread] = std::max(shared[thread], shared[thread + width]);
      if (width > 1) return;
      machine.template at<std::uint16_t>(launch.workspace + placed.formula.maxima + own * sizeof(std::uint16_t)) =
          static_cast<std::uint16_t>(shared[0]);
    });
  }
}

}  // namespace reshard::cuda
