#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/devices/cuda/gpu.h"

namespace reshard::cuda {

/// Lists of copies as the kernel reads them, one after another, before they are uploaded.
class Tables {
 public:
  /// One launch's stretch of the entries and the tiles.
  struct Table {
    std::size_t first_entry = 0;
    std::size_t first_tile = 0;
    std::uint32_t units = 0;
  };

  /// Adds a table. `copies` must have fewer than 2^31 units in all.
  Table add(std::span<const Copy> copies);
  void clear();
  /// Makes room for one table, so that adding it allocates nothing. Returns the most that bytes() can then be.
  std::size_t reserve(std::size_t copies, std::size_t units);

  /// The size of the image that write() makes.
  [[nodiscard]] std::size_t bytes() const;
  void write(std::byte* image) const;
  /// `base`, made to run `table` from an image that has been uploaded to `uploaded`.
  [[nodiscard]] Launch launch_of(const Table& table, const std::byte* uploaded, Launch base) const;

 private:
  void add_entry(const Copy& copy, Table& table);

  std::vector<Entry> entries_;
  std::vector<std::uint32_t> tiles_;
};

[[nodiscard]] std::int64_t units_of(const Copy& copy);
[[nodiscard]] PlaceKeys make_place_keys();

}  // namespace reshard::cuda
