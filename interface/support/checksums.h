#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <reshard/box.h>

namespace reshard {

/// Checksums checks the CRC-32s of a file's records from the bytes that are being read anyway. Those may come in any
/// order, more than once, and from several threads.
class Checksums {
 public:
  /// Adds a record. It is not for a time when other threads are reading.
  void expect(Interval record, std::uint32_t crc);

  /// Takes in `bytes` from `offset` of the file, as far as they are of the record in which they start.
  void add(std::int64_t offset, std::span<const std::byte> bytes);

  /// What is still unread of the records that have been read in part.
  [[nodiscard]] std::vector<Interval> gaps();

  /// A record that has been read in full, and has another CRC.
  [[nodiscard]] std::optional<Interval> damaged();

 private:
  struct Record {
    Interval bytes;
    std::uint32_t crc = 0;
    bool is_done = false;
  };

  /// Of a record that has been read in part.
  struct Progress {
    std::map<std::int64_t, std::int64_t> gaps;  ///< The beginning of each, by its end.
    std::int64_t missing = 0;                   ///< Bytes that `crc` lacks: the gaps, and what threads are working on.
    std::uint32_t crc = 0;

    /// Takes the first bytes of `wanted` that are in a gap out of it. They are none, if there are no such.
    Interval claim(Interval wanted);
  };

  [[nodiscard]] Record* find(std::int64_t offset);

  std::mutex mutex_;
  std::vector<Record> records_;
  bool is_sorted_ = true;
  std::map<std::int64_t, Progress> progress_;  ///< By the record's first byte.
  std::optional<Interval> damaged_;
};

}  // namespace reshard
