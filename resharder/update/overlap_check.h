#pragma once

#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include <reshard/source.h>

#include "interface/layout/tables.h"

namespace reshard {

/// Refuses to write a buffer whose memory is also another's. The digest cannot see that, as it reads nothing back.
/// Two buffers may share memory only where both have the same elements there, as tied weights do.
class OverlapCheck {
 public:
  /// Buffers are numbered in the order of these calls. It keeps references to `owner` and to the layout's tables.
  void add(std::string_view owner, const Layout& layout, const LocalBuffer& local_buffer, bool is_written);

  /// Null, for a buffer that is not in memory.
  void place(std::size_t number, const std::byte* address) {
    if (std::exchange(spans_[number].begin, address) != address) is_checked_ = false;
  }

  /// Throws InputError with both names. It does nothing unless a buffer has moved, and allocates only to fail.
  void run();

 private:
  struct Span {
    const std::byte* begin = nullptr;
    std::int64_t bytes = 0;
  };

  struct Known {
    std::string_view owner;
    const LayoutTables* tables;
    LocalBuffer local_buffer;
    bool is_written;
  };

  [[nodiscard]] const std::byte* end_of(std::size_t number) const {
    return spans_[number].begin + spans_[number].bytes;
  }
  /// Whether `outer` has each element of `inner` at the same address.
  [[nodiscard]] bool includes(std::size_t outer, std::size_t inner) const;
  void compare(std::size_t earlier, std::size_t later) const;

  std::vector<Span> spans_;  ///< Apart from the rest, since every update goes through them.
  std::vector<Known> known_;
  std::vector<std::size_t> order_;
  bool is_checked_ = false;
};

}  // namespace reshard
