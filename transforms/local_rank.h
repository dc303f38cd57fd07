#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "interface/device.h"
#include "interface/layout_tables.h"
#include "transforms/tile.h"

namespace reshard::transforms {

/// Fills a tile of a matrix that is worked out on demand. Called from several threads at once.
using Maker = std::function<void(const Tile& to)>;

/// Boxes of one such matrix, each row-major, end to end.
struct MadeBuffer {
  struct Part {
    Rect rect;
    Maker make;
  };

  DType dtype = DType::f32;
  std::vector<Part> parts;
};

/// A source rank in this process: its own buffers, and after them those that are made from them.
class LocalRank final : public ReadableSource {
 public:
  /// `layout` is the one that lists them all. It keeps a reference to both.
  LocalRank(ShardSource& origin, const Layout& layout);

  /// Returns its number.
  std::size_t add(MadeBuffer buffer);
  /// From now on, a made buffer is found in `memory`. Only read() still makes it.
  void keep_in(std::size_t buffer, ConstMemory memory) { memory_[buffer] = memory; }

  /// Acquires the origin, and checks its memory, until release().
  void hold(Version version, const Device& device);

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override { return memory_; }
  void release() noexcept override;
  void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const override;
  [[nodiscard]] bool read_rows(std::size_t buffer, const Copy& copy, std::byte* to) const override;

  /// Null for a buffer that must be read.
  [[nodiscard]] const std::byte* address_of(std::size_t buffer) const { return memory_[buffer].data(); }

 private:
  ShardSource& origin_;
  const ReadableSource* readable_;
  Layout promised_;
  int rank_;
  std::string name_;
  std::vector<Holding> own_;
  std::vector<std::int64_t> sizes_;  ///< Of those, in bytes.
  const Layout& layout_;
  std::vector<ConstMemory> memory_;
  std::vector<MadeBuffer> made_;
  bool is_held_ = false;
};

/// One box of a matrix, and where a rank in this process holds it.
class Patch {
 public:
  Patch(const LocalRank& rank, std::size_t buffer, DType dtype, const Part& part)
      : rank_(&rank),
        buffer_(buffer),
        dtype_(dtype),
        rect_(Rect::of(part.box)),
        offset_(part.offset),
        strides_{part.strides[0], part.strides[1]} {}

  [[nodiscard]] const Rect& rect() const { return rect_; }

  /// Copies some of it, and casts.
  void copy_to(const Tile& to) const;

  /// Calls `use` with tiles of type `dtype`, of at most 2 bytes, that make up `rect`. They are to be read only.
  template <class Use>
  void visit(const Rect& rect, DType dtype, Use use) const {
    if (const std::byte* address = rank_->address_of(buffer_);
        address != nullptr && dtype == dtype_ && strides_[1] == 1) {
      return use(Tile{rect, dtype, const_cast<std::byte*>(address) + byte_of(rect), strides_[0] * size_of(dtype)});
    }
    std::array<std::uint16_t, kTileElements> scratch;  // NOLINT(*-member-init)
    for_each_tile(rect, [&](const Rect& some) {
      const Tile tile = Tile::packed(some, dtype, scratch.data());
      copy_to(tile);
      use(tile);
    });
  }

 private:
  [[nodiscard]] std::int64_t byte_of(const Rect& rect) const;

  const LocalRank* rank_;
  std::size_t buffer_;
  DType dtype_;
  Rect rect_;
  std::int64_t offset_;
  std::array<std::int64_t, 2> strides_;
};

/// A maker of any float type, from one whose `make` gets aligned, packed tiles of fp32.
[[nodiscard]] Maker by_way_of_fp32(Maker make);

}  // namespace reshard::transforms
