#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

/// OverlapCheck refuses to write a buffer whose memory is also another's. The digest cannot see that, as it reads
/// nothing back. Two buffers may share memory only where both have the same elements there, as tied weights do.
class OverlapCheck {
 public:
  /// Buffers are numbered in the order of these calls. It keeps references to `owner` and to the layout's tables.
  void add(std::string_view owner, const Layout& layout, const LocalBuffer& local_buffer, bool is_written);

  /// Null, for a buffer that is not in memory.
  void place(std::size_t number, const std::byte* address) {
    if (std::exchange(addresses_[number], address) != address) is_checked_ = false;
  }

  /// Throws InputError with both names. It does nothing unless a buffer has moved, and allocates only to fail.
  void run();

  struct Unlist {
    void operator()(OverlapCheck* check) const noexcept;
  };
  using Listing = std::unique_ptr<OverlapCheck, Unlist>;

  /// Runs, and also compares with this process's other connections that hold a Listing, as when a trainer and an engine
  /// are two threads. The result must be dropped before any of the buffers may be freed.
  [[nodiscard]] Listing run_with_others();

  struct Entry {
    std::string_view owner;
    const LayoutTables* tables;
    LocalBuffer local_buffer;
    bool is_written;
    std::int64_t bytes;
    const std::byte* begin = nullptr;
  };

 private:
  std::vector<const std::byte*> addresses_;  ///< Apart from the entries, since every update goes through them.
  std::vector<Entry> entries_;
  std::vector<const Entry*> sorted_;  ///< Those in memory, by address.
  bool is_checked_ = false;
  OverlapCheck* next_listed_ = nullptr;
};

}  // namespace reshard
