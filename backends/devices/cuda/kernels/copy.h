#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backends/devices/cuda/kernels/host_device.h"
#include "backends/devices/cuda/kernels/table.h"

// The kernel that copies.

namespace reshard::cuda {

struct alignas(kVectorBytes) Vector {
  std::uint32_t words[4];
};

/// What a thread has yet to add to a partial digest.
struct alignas(kVectorBytes) Pending {
  std::int32_t partial;
  std::uint32_t high;
  std::uint32_t low;
  std::uint32_t elements;
};

/// What a thread keeps in shared memory.
struct ThreadState {
  static constexpr std::uint32_t kNoUnit = ~0U;

  Pending pending;
  std::uint32_t suspect;  ///< The first unit of one of its runs that may have overflowed.
};

/// A sum of values times keys, kept apart by the keys' two bytes.
struct Dot {
  std::uint32_t low = 0;
  std::uint32_t high = 0;

  [[nodiscard]] RESHARD_HOST_DEVICE std::uint32_t sum() const { return low + (high << 8); }
};

/// The `index`-th element of `kBytes` bytes.
template <int kBytes>
RESHARD_HOST_DEVICE std::uint64_t element_of(const Vector* vectors, int index) {
  const auto word = [&](int number) { return vectors[number / 4].words[number % 4]; };
  // As `if constexpr`, this trips nvcc 12.0.
  if (kBytes == 8) return word(2 * index) | std::uint64_t{word(2 * index + 1)} << 32;
  constexpr auto kMask = static_cast<std::uint32_t>(~std::uint64_t{0} >> (64 - 8 * kBytes));
  return word(index * kBytes / 4) >> (index * kBytes % 4 * 8) & kMask;
}

/// Moves a narrow float's magnitude into fp32's fields, and lets an exact multiplication change the bias.
RESHARD_HOST_DEVICE std::uint32_t rescaled(std::uint32_t bits, float scale) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  value *= scale;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

/// digest::word_of, without its loop over subnormals.
RESHARD_HOST_DEVICE std::uint32_t widen(DType dtype, std::uint64_t bits) {
  const auto word = static_cast<std::uint32_t>(dtype == DType::f8_e5m2 ? bits << 8 : bits);
  if (dtype == DType::f16 || dtype == DType::f8_e5m2) {
    const std::uint32_t magnitude = word & 0x7fff;
    const std::uint32_t not_finite = (magnitude == 0x7c00 ? 0x7f800000 : 0x7fc00000) | magnitude << 13;
    return (word & 0x8000) << 16 | (magnitude >= 0x7c00 ? not_finite : rescaled(magnitude << 13, 0x1p112F));
  }
  if (dtype != DType::f8_e4m3) return digest::word_of(dtype, bits);
  return (word & 0x80) << 24 | ((word & 0x7f) == 0x7f ? 0x7fc00000 : rescaled((word & 0x7f) << 20, 0x1p120F));
}

/// Rounds to nearest even, and gives the NaNs that an x86 CPU does.
template <class Machine>
RESHARD_HOST_DEVICE std::uint64_t cast(Machine& machine, DType from, DType to, std::uint64_t bits) {
  if (from == to) return bits;
  const std::uint32_t word = widen(from, bits);
  const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
  if (to == DType::bf16) return is_nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  if (to == DType::f16) return is_nan ? (word >> 16 & 0x8000) | 0x7e00 | (word >> 13 & 0x3ff) : machine.to_half(word);
  return word;
}

template <class Machine>
RESHARD_HOST_DEVICE std::uint64_t load(Machine& machine, Address address, std::uint32_t bytes) {
  if (bytes == 2 && address % 2 == 0) return machine.template at<std::uint16_t>(address);
  if (bytes == 4 && address % 4 == 0) return machine.template at<std::uint32_t>(address);
  std::uint64_t bits = 0;
  RESHARD_NOT_UNROLLED
  for (std::uint32_t byte = 0; byte < bytes; ++byte)
    bits |= std::uint64_t{machine.template at<std::uint8_t>(address + byte)} << 8 * byte;
  return bits;
}

/// One thread's part of a tile. Each warp has a stretch of its own, so that the warps wait for different entries side
/// by side; and its threads take the units in turn, so that their accesses are consecutive.
template <class Machine>
class Worker {
 public:
  RESHARD_HOST_DEVICE Worker(Machine& machine, const Launch& launch, ThreadState& state)
      : machine_(machine), launch_(launch), pending_(state.pending), suspect_(state.suspect) {}

  RESHARD_HOST_DEVICE void run(std::uint32_t tile, std::uint32_t thread) {
    for_each_run(tile, thread, [&](const Entry& entry, Run& run) {
      if (!is_made(run.from)) run_units(entry, run);
    });
    const std::uint32_t suspect = suspect_;
    if (suspect == ThreadState::kNoUnit) return;
    // The same tile and thread. Named so, they would keep registers throughout the first pass, which has none to spare.
    for_each_run(suspect / kTileUnits, suspect % kTileUnits / kStretch * kWarp + suspect % kWarp,
                 [&](const Entry& entry, Run& run) { find_overflow(entry, run); });
  }

  template <class Action>
  RESHARD_HOST_DEVICE void for_each_run(std::uint32_t tile, std::uint32_t thread, Action action) {
    const std::uint32_t begin = tile * kTileUnits + thread / kWarp * kStretch;
    const std::uint32_t end = lesser(begin + kStretch, launch_.units);
    std::uint32_t first = at<std::uint32_t>(launch_.tiles, tile);
    for (std::uint32_t unit = begin + thread % kWarp; unit < end;) {
      for (std::uint32_t above = at<std::uint32_t>(launch_.tiles, tile + 1); first < above;) {
        const std::uint32_t middle = (first + above + 1) / 2;
        if (at<Entry>(launch_.entries, middle).first_unit <= unit) {
          first = middle;
        } else {
          above = middle - 1;
        }
      }
      const Entry& entry = at<Entry>(launch_.entries, first);
      const std::uint32_t start = entry.first_unit;
      // A run has one partial digest, which keeps additions to memory out of the inner loops.
      const Copy::Place& place = entry.copy.place;
      const std::uint32_t row = entry.per_row.divide(unit - start);
      const std::uint32_t stop =
          lesser(end, start + entry.row_units * (place.partial_stride == 0 ? entry.copy.rows : row + 1));
      const bool is_digested = place.partial != Copy::Place::kNoPartial;
      const auto partial = static_cast<std::int32_t>(place.partial + row * place.partial_stride);
      Run run{address_of(entry.copy.from),
              address_of(entry.copy.to),
              unit - start,
              stop - start,
              is_digested,
              is_digested
                  ? at<std::uint64_t>(launch_.partials + sizeof(PartialDigest) * partial + offsetof(PartialDigest, key))
                  : 0};
      action(entry, run);
      if (run.may_have_overflowed) suspect_ = unit;
      gather({partial, run.sum.high, run.sum.low, run.elements});
      unit += (stop - unit + kWarp - 1) / kWarp * kWarp;
    }
  }

  RESHARD_HOST_DEVICE void gather(Pending more) {
    if (more.elements == 0) return;
    if (more.partial != pending_.partial) flush();
    pending_ = {more.partial, pending_.high + more.high, pending_.low + more.low, pending_.elements + more.elements};
  }

  RESHARD_HOST_DEVICE void flush() {
    if (pending_.elements != 0 && machine_.pool(pending_)) {
      const Address partial = launch_.partials + sizeof(PartialDigest) * pending_.partial;
      machine_.add(partial + offsetof(PartialDigest, digest) + offsetof(Digest, high), pending_.high);
      machine_.add(partial + offsetof(PartialDigest, digest) + offsetof(Digest, low), pending_.low);
      machine_.add(partial + offsetof(PartialDigest, elements), std::uint64_t{pending_.elements});
    }
    pending_ = {};
  }

 protected:
  static constexpr std::uint32_t kStretch = kTileUnits / (kThreads / kWarp);

  /// This thread's units of one entry, and what they add to their partial digest.
  struct Run {
    Address from;  ///< Of the copy's first elements. Zeros and nowhere have the address 0.
    Address to;
    std::uint32_t first;
    std::uint32_t stop;
    bool is_digested;
    std::uint64_t key;
    Digest sum = {};
    std::uint32_t elements = 0;
    bool may_have_overflowed = false;  ///< A cast has given an infinity or a NaN.
  };

  RESHARD_HOST_DEVICE static std::uint32_t lesser(std::uint32_t a, std::uint32_t b) { return a < b ? a : b; }

  template <class T>
  RESHARD_HOST_DEVICE T& at(Address array, std::uint64_t index = 0) const {
    return machine_.template at<T>(array + index * sizeof(T));
  }

  [[nodiscard]] RESHARD_HOST_DEVICE Address address_of(const Copy::End& end) const {
    if (end.buffer >= 0) return at<Address>(launch_.buffers, end.buffer) + end.offset;
    if (end.buffer == Copy::kBucket) return launch_.bucket + end.offset;
    return end.buffer == kPinned ? launch_.pinned + end.offset : 0;
  }

  RESHARD_HOST_DEVICE static bool is_in_vectors(const Entry& entry, const Run& run) {
    return entry.in_vectors && (run.from | run.to) % kVectorBytes == 0;
  }

  RESHARD_HOST_DEVICE void run_units(const Entry& entry, Run& run) const {
    using enum DType;
    if (!is_in_vectors(entry, run)) return run_elements(entry, run);
    const DType from = entry.copy.from.dtype;
    const DType to = entry.copy.to.dtype;
    if (from == bf16 && to == bf16) return run_vectors<bf16, 2, bf16, 2>(entry, run);
    if (from == f32 && to == bf16) return run_vectors<f32, 4, bf16, 2>(entry, run);
    if (from == f16 && to == bf16) return run_vectors<f16, 2, bf16, 2>(entry, run);
    if (from == f16 && to == f16) return run_vectors<f16, 2, f16, 2>(entry, run);
    if (from == f32 && to == f16) return run_vectors<f32, 4, f16, 2>(entry, run);
    if (from == bf16 && to == f16) return run_vectors<bf16, 2, f16, 2>(entry, run);
    if (from == bf16) return run_vectors<bf16, 2, f32, 4>(entry, run);
    if (from == f16) return run_vectors<f16, 2, f32, 4>(entry, run);
    if (from == f8_e4m3) return run_vectors<f8_e4m3, 1, f8_e4m3, 1>(entry, run);
    if (from == f8_e5m2) return run_vectors<f8_e5m2, 1, f8_e5m2, 1>(entry, run);
    if (from == f8_e8m0) return run_vectors<f8_e8m0, 1, f8_e8m0, 1>(entry, run);
    // The rest are copied and digested as bits.
    if (entry.to_bytes == 1) return run_vectors<u8, 1, u8, 1>(entry, run);
    if (entry.to_bytes == 2) return run_vectors<u16, 2, u16, 2>(entry, run);
    if (entry.to_bytes == 4) return run_vectors<u32, 4, u32, 4>(entry, run);
    run_vectors<u64, 8, u64, 8>(entry, run);
  }

  template <DType kFrom, int kFromBytes, DType kTo, int kToBytes>
  RESHARD_HOST_DEVICE void run_vectors(const Entry& entry, Run& run) const {
    constexpr int kElements = unit_elements(kToBytes);
    constexpr int kIn = kElements * kFromBytes / kVectorBytes;
    constexpr int kOut = kElements * kToBytes / kVectorBytes;
    // Four loads are in flight before the first is used; but types that hold few of a model's bytes get short code.
    constexpr bool kIsRare = kTo == DType::f8_e5m2 || kTo == DType::f8_e8m0 || kTo == DType::u8 || kTo == DType::u16;
    constexpr int kAtOnce = kIsRare ? 1 : (kTo == DType::f8_e4m3 ? 2 : 4) / kIn;
    // Copies, or the compiler would read them again after each store.
    const std::uint32_t row_units = entry.row_units;
    const Divisor per_row = entry.per_row;
    const std::int64_t from_stride = entry.copy.from.row_stride;
    const std::int64_t to_stride = entry.copy.to.row_stride;
    const std::int64_t first_position = entry.copy.place.position;
    const std::int64_t position_stride = entry.copy.place.row_stride;
    if (run.is_digested) run.elements = (run.stop - run.first + kWarp - 1) / kWarp * kElements;

    RESHARD_NOT_UNROLLED
    for (std::uint32_t unit = run.first; unit < run.stop; unit += kAtOnce * kWarp) {
      Vector in[kAtOnce][kIn] = {};
      RESHARD_UNROLLED
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const std::uint32_t mine = unit + turn * kWarp;
        const std::uint32_t row = per_row.divide(mine);
        const std::uint64_t column = mine - row * row_units;
        if (mine >= run.stop || run.from == 0) continue;
        RESHARD_UNROLLED
        for (int part = 0; part < kIn; ++part) {
          in[turn][part] = at<Vector>(run.from + row * from_stride, column * kIn + part);
        }
      }
      RESHARD_UNROLLED
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const std::uint32_t mine = unit + turn * kWarp;
        if (mine >= run.stop) break;
        const std::uint32_t row = per_row.divide(mine);
        const std::uint64_t column = mine - row * row_units;
        Vector out[kOut] = {};
        RESHARD_UNROLLED
        for (int index = 0; index < (kFrom == kTo ? kOut : kElements); ++index) {
          if constexpr (kFrom == kTo) {
            out[index] = in[turn][index];
          } else {
            const auto bits =
                static_cast<std::uint32_t>(cast(machine_, kFrom, kTo, element_of<kFromBytes>(in[turn], index)));
            const int byte = index * kToBytes;
            out[byte / 16].words[byte / 4 % 4] |= bits << (byte % 4 * 8);
          }
        }
        if constexpr (least_overflow(kTo) < least_overflow(kFrom)) {
          constexpr std::uint32_t kAboveInfinity = 0x8000 - (kTo == DType::f16 ? 0x7c00 : 0x7f80);
          std::uint32_t carries = 0;
          RESHARD_UNROLLED
          for (const std::uint32_t word : out[0].words) carries |= (word & 0x7fff7fff) + kAboveInfinity * 0x10001;
          run.may_have_overflowed |= (carries & 0x80008000) != 0;
        }
        RESHARD_UNROLLED
        for (int part = 0; part < kOut; ++part) {
          if (run.to != 0) at<Vector>(run.to + row * to_stride, column * kOut + part) = out[part];
        }
        if (!run.is_digested) continue;
        const std::uint64_t position = first_position + row * position_stride + column * kElements;
        run.sum += digest::multiplier(run.key, static_cast<std::int64_t>(position / digest::kBlock)) *
                   sum_in_block<kTo, kToBytes>(position % digest::kBlock, out);
      }
    }
  }

  /// Goes through a run again, since its source may have had the infinity or the NaN already.
  RESHARD_HOST_DEVICE void find_overflow(const Entry& entry, const Run& run) const {
    const Copy& copy = entry.copy;
    if (copy.from.dtype == copy.to.dtype || run.from == 0 || is_made(run.from)) return;
    const auto check = [&](std::int64_t row, std::int64_t column) {
      const std::uint64_t read = load(machine_, run.from + offset_of(copy.from, row, column), entry.from_bytes);
      if (overflows(widen(copy.from.dtype, read), copy.to.dtype)) report_overflow(copy, row, column);
    };
    if (!is_in_vectors(entry, run)) return for_each_element(entry, run, check);
    const std::uint32_t elements = unit_elements(entry.to_bytes);
    RESHARD_NOT_UNROLLED
    for (std::uint32_t unit = run.first; unit < run.stop; unit += kWarp) {
      const std::int64_t row = entry.per_row.divide(unit);
      const std::int64_t first = (unit - row * entry.row_units) * elements;
      RESHARD_NOT_UNROLLED
      for (std::int64_t column = first; column < first + elements; ++column) check(row, column);
    }
  }

  RESHARD_HOST_DEVICE void report_overflow(const Copy& copy, std::int64_t row, std::int64_t column) const {
    at<std::uint64_t>(launch_.overflow) =
        pack({copy.from.buffer, copy.from.offset + offset_of(copy.from, row, column), copy.to.dtype});
  }

  /// digest::term_in_block, for a whole unit. That lies within one block, and starts at a multiple of 8.
  template <DType kType, int kBytes>
  RESHARD_HOST_DEVICE Digest sum_in_block(std::uint32_t place, const Vector* unit) const {
    // The lower half of such a type's word is 0, and adds nothing. So two elements make a pair.
    constexpr bool kInUppers = kType == DType::bf16 || (kBytes == 1 && kType != DType::u8);
    constexpr int kPerPair = kInUppers ? 2 : 1;
    constexpr std::uint32_t kFlips = std::uint32_t{digest::kFlipped} << 16 | (kInUppers ? digest::kFlipped : 0);
    const auto word = [&](int index) { return widen(kType, element_of<kBytes>(unit, index)); };
    const Address table = launch_.place_keys +
                          (kInUppers ? offsetof(PlaceKeys, of_uppers) : offsetof(PlaceKeys, of_words)) +
                          place * (sizeof(KeyPair) / kPerPair);
    Dot dots[2];
    RESHARD_UNROLLED
    for (int first = 0; first < static_cast<int>(unit_elements(kBytes)) / kPerPair; first += 4) {
      RESHARD_UNROLLED
      for (int sum = 0; sum < 2; ++sum) {
        const Vector keys = at<Vector>(table, (sum * digest::kBlock / kPerPair + first) / 4);
        RESHARD_UNROLLED
        for (int pair = first; pair < first + 4; ++pair) {
          const std::uint32_t halves = kInUppers ? word(2 * pair) >> 16 | word(2 * pair + 1) : word(pair);
          machine_.dot(dots[sum], halves ^ kFlips, keys.words[pair - first]);
        }
      }
    }
    return {dots[0].sum(), dots[1].sum()};
  }

  /// For any strides and addresses. Each 32 units of a row share out their elements in turn, so that a warp's accesses
  /// are still consecutive.
  template <class Action>
  RESHARD_HOST_DEVICE static void for_each_element(const Entry& entry, const Run& run, Action action) {
    const std::uint32_t elements = unit_elements(entry.to_bytes);
    RESHARD_NOT_UNROLLED
    for (std::uint32_t unit = run.first; unit < run.stop; unit += kWarp) {
      const std::int64_t row = entry.per_row.divide(unit);
      const auto in_row = static_cast<std::uint32_t>(unit - row * entry.row_units);
      const std::uint32_t first = in_row / kWarp * kWarp;
      const std::uint32_t width = lesser(kWarp, entry.row_units - first);
      const std::int64_t end = lesser(entry.copy.columns, (first + width) * elements);
      RESHARD_NOT_UNROLLED
      for (std::int64_t column = first * elements + in_row % kWarp; column < end; column += width) action(row, column);
    }
  }

  RESHARD_HOST_DEVICE void run_elements(const Entry& entry, Run& run) const {
    const Copy& copy = entry.copy;
    for_each_element(entry, run, [&](std::int64_t row, std::int64_t column) {
      const Address from = run.from + offset_of(copy.from, row, column);
      put_element(entry, run, row, column, run.from == 0 ? 0 : load(machine_, from, entry.from_bytes));
    });
  }

  template <class Side>
  RESHARD_HOST_DEVICE static std::int64_t offset_of(const Side& side, std::int64_t row, std::int64_t column) {
    return row * side.row_stride + column * side.column_stride;
  }

  /// Casts, writes and digests what was `read`.
  RESHARD_HOST_DEVICE void put_element(const Entry& entry, Run& run, std::int64_t row, std::int64_t column,
                                       std::uint64_t read) const {
    const Copy& copy = entry.copy;
    const std::uint64_t bits = cast(machine_, copy.from.dtype, copy.to.dtype, read);
    run.may_have_overflowed |= copy.from.dtype != copy.to.dtype && !stays_finite(widen(copy.to.dtype, bits));
    if (run.to != 0) store(run.to + offset_of(copy.to, row, column), entry.to_bytes, bits);
    if (!run.is_digested) return;
    run.sum +=
        digest::term(run.key, copy.place.position + offset_of(copy.place, row, column), widen(copy.to.dtype, bits));
    ++run.elements;
  }

  RESHARD_HOST_DEVICE void store(Address address, std::uint32_t bytes, std::uint64_t bits) const {
    if (bytes == 2 && address % 2 == 0) {
      at<std::uint16_t>(address) = static_cast<std::uint16_t>(bits);
    } else if (bytes == 4 && address % 4 == 0) {
      at<std::uint32_t>(address) = static_cast<std::uint32_t>(bits);
    } else {
      RESHARD_NOT_UNROLLED
      for (std::uint32_t byte = 0; byte < bytes; ++byte)
        at<std::uint8_t>(address, byte) = static_cast<std::uint8_t>(bits >> 8 * byte);
    }
  }

  Machine& machine_;
  const Launch& launch_;
  Pending& pending_;
  std::uint32_t& suspect_;
};

/// Runs one tile. `shared` has room for kThreads, and is the block's own.
template <template <class> class WorkerKind = Worker, class Machine>
RESHARD_HOST_DEVICE void run_tile(Machine& machine, const Launch& launch, std::uint32_t tile, ThreadState* shared) {
  machine.each_thread([&](std::uint32_t thread) {
    shared[thread] = {{}, ThreadState::kNoUnit};
    WorkerKind<Machine>(machine, launch, shared[thread]).run(tile, thread);
  });
  if (launch.partials == 0) return;

  // Additions to one address take turns. So one warp collects the sums, and a tile adds to each partial digest about
  // once.
  machine.each_thread([&](std::uint32_t thread) {
    if (thread >= kWarp) return;
    Worker<Machine> worker(machine, launch, shared[thread]);
    RESHARD_NOT_UNROLLED
    for (std::uint32_t other = thread + kWarp; other < kThreads; other += kWarp) worker.gather(shared[other].pending);
    worker.flush();
  });
}

}  // namespace reshard::cuda
