#include "backends/devices/cuda/tables.h"

#include <algorithm>
#include <limits>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::cuda {
namespace {

std::int64_t unit_of(const Copy& copy) { return unit_elements(size_of(copy.to.dtype)); }

/// Whether whole units of `copy` can be moved and digested as vectors, where its first elements are aligned.
bool suits_vectors(const Copy& copy) {
  const auto is_unbroken = [&](const Copy::End& end) {
    if (end.buffer == Copy::kZeros || end.buffer == Copy::kNowhere) return true;
    return end.column_stride == size_of(end.dtype) && (copy.rows == 1 || end.row_stride % kVectorBytes == 0);
  };
  const Copy::Place& place = copy.place;
  const bool is_in_step = place.column_stride == 1 && place.position % unit_of(copy) == 0 &&
                          (copy.rows == 1 || place.row_stride % unit_of(copy) == 0);
  return is_unbroken(copy.from) && is_unbroken(copy.to) && (place.partial == Copy::Place::kNoPartial || is_in_step);
}

KeyPair pair_of(std::uint16_t first, std::uint16_t second) {
  return (first & 0xffU) | (second & 0xffU) << 8 | (first & 0xff00U) << 8 | (second & 0xff00U) << 16;
}

}  // namespace

std::int64_t units_of(const Copy& copy) { return copy.rows * ceil_div(copy.columns, unit_of(copy)); }

PlaceKeys make_place_keys() {
  using enum digest::Half;
  PlaceKeys table{};
  for (const digest::Sum sum : {digest::Sum::high, digest::Sum::low}) {
    const auto key = [&](digest::Half half, std::int64_t place) { return digest::place_key(sum, half, place); };
    for (std::int64_t place = 0; place < digest::kBlock; ++place) {
      table.of_words[static_cast<int>(sum)][place] = pair_of(key(lower, place), key(upper, place));
      if (place % 2 == 0)
        table.of_uppers[static_cast<int>(sum)][place / 2] = pair_of(key(upper, place), key(upper, place + 1));
    }
  }
  return table;
}

Tables::Table Tables::add(std::span<const Copy> copies) {
  Table table{entries_.size(), tiles_.size()};
  for (const Copy& copy : copies) {
    // The ends of rows that do not fill a unit get an entry of their own, and leave the rest to vectors.
    const std::int64_t whole = suits_vectors(copy) ? copy.columns / unit_of(copy) * unit_of(copy) : 0;
    add_entry(copy.some_columns(0, whole), table);
    add_entry(copy.some_columns(whole, copy.columns - whole), table);
  }
  if (table.units > 0) tiles_.push_back(static_cast<std::uint32_t>(entries_.size() - table.first_entry - 1));
  return table;
}

void Tables::add_entry(const Copy& copy, Table& table) {
  const std::int64_t units = units_of(copy);
  if (units == 0) return;
  if (units > std::numeric_limits<std::int32_t>::max() - std::int64_t{table.units}) {
    fail("a batch of more than {} units is too large for one launch", std::numeric_limits<std::int32_t>::max());
  }
  const auto number = static_cast<std::uint32_t>(entries_.size() - table.first_entry);
  const auto row_units = static_cast<std::uint32_t>(units / copy.rows);
  entries_.push_back(
      {copy, table.units, row_units, Divisor(row_units), static_cast<std::uint8_t>(size_of(copy.from.dtype)),
       static_cast<std::uint8_t>(size_of(copy.to.dtype)), suits_vectors(copy) && copy.columns % unit_of(copy) == 0});
  table.units += static_cast<std::uint32_t>(units);
  tiles_.resize(table.first_tile + ceil_div(table.units, kTileUnits), number);
}

void Tables::clear() {
  entries_.clear();
  tiles_.clear();
}

std::size_t Tables::reserve(std::size_t copies, std::size_t units) {
  entries_.reserve(2 * copies);
  tiles_.reserve(units / kTileUnits + 2);
  return entries_.capacity() * sizeof(Entry) + tiles_.capacity() * sizeof(std::uint32_t);
}

std::size_t Tables::bytes() const { return std::span(entries_).size_bytes() + std::span(tiles_).size_bytes(); }

void Tables::write(std::byte* image) const {
  std::ranges::copy(std::as_bytes(std::span(tiles_)), std::ranges::copy(std::as_bytes(std::span(entries_)), image).out);
}

Launch Tables::launch_of(const Table& table, const std::byte* uploaded, Launch base) const {
  base.entries = address_of(uploaded) + table.first_entry * sizeof(Entry);
  base.tiles = address_of(uploaded) + std::span(entries_).size_bytes() + table.first_tile * sizeof(std::uint32_t);
  base.units = table.units;
  return base;
}

}  // namespace reshard::cuda
