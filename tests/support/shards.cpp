#include "support/shards.h"

#include <algorithm>
#include <cstring>

#define XXH_INLINE_ALL
#include <fmt/core.h>
#include <xxhash.h>

namespace reshard::test {
namespace {

/// Has no zeros, so that it cannot pass for padding.
Bytes noise(std::size_t size) {
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; ++at) bytes[at] = static_cast<std::byte>(at * 167 % 251 + 1);
  return bytes;
}

std::uint64_t encode(std::uint64_t code, DType dtype) {
  const std::uint64_t sign = code & 1;
  const std::uint64_t exponent = code >> 1 & 15;  // Biased by 8.
  const std::uint64_t mantissa = code >> 5 & 127;
  const std::uint64_t bf16 = sign << 15 | (exponent + 119) << 7 | mantissa;
  if (dtype == DType::bf16) return bf16;
  if (dtype == DType::f32) return bf16 << 16;
  return dtype == DType::f16 ? sign << 15 | (exponent + 7) << 10 | mantissa << 3 : code;
}

void write_piece(const Piece& piece, DType dtype, Version version, std::byte* buffer) {
  const auto seed_of = [&](Version own) { return XXH64(piece.tensor.name.c_str(), piece.tensor.name.size(), own); };
  const std::uint64_t seed = seed_of(version);
  const std::uint64_t settled = seed_of(kNearlySettled);
  const std::int64_t size = size_of(dtype);
  for_each_element(piece, [&](std::int64_t number, std::int64_t place) {
    std::uint64_t code = XXH64(&number, sizeof(number), seed);
    if (version > kNearlySettled && code % 101 != 0) code = XXH64(&number, sizeof(number), settled);
    const std::uint64_t value = encode(code, dtype);
    std::memcpy(buffer + place * size, &value, size);
  });
}

}  // namespace

void for_each_element(const Piece& piece, const std::function<void(std::int64_t, std::int64_t)>& visit) {
  Shape shape = piece.tensor.shape;
  if (const auto [axis, ways] = piece.interleave; ways > 1) {
    shape.insert(shape.begin() + axis, shape[axis] / ways);
    shape[axis + 1] = ways;
  }
  std::int64_t count = 1;
  for (const Interval& axis : piece.box) count *= axis.size();
  for (std::int64_t element = 0; element < count; ++element) {
    std::int64_t number = 0;
    std::int64_t place = piece.strides.empty() ? element : 0;
    std::int64_t rest = element;
    std::int64_t tensor_stride = 1;
    for (std::size_t axis = piece.box.size(); axis-- > 0;) {
      const std::int64_t step = rest % piece.box[axis].size();
      rest /= piece.box[axis].size();
      number += (piece.box[axis].begin + step) * tensor_stride;
      tensor_stride *= shape[axis];
      if (!piece.strides.empty()) place += step * piece.strides[axis];
    }
    visit(number, piece.offset + place);
  }
}

Shards::Shards(std::vector<Buffer> buffers) : buffers_(std::move(buffers)) { scramble(); }

Memory Shards::memory(std::size_t buffer) {
  return Memory(guarded_.at(buffer)).subspan(guard_, buffers_[buffer].bytes());
}

std::vector<Memory> Shards::memory() {
  std::vector<Memory> all(buffers_.size());
  for (std::size_t buffer = 0; buffer < all.size(); ++buffer) all[buffer] = memory(buffer);
  return all;
}

void Shards::scramble(std::size_t skew) {
  guard_ = 64 + skew;
  std::vector<Bytes> moved(buffers_.size());
  std::ranges::transform(buffers_, moved.begin(), [&](const Buffer& b) { return noise(b.bytes() + 2 * guard_); });
  guarded_ = std::move(moved);
}

void Shards::write_weights(Version version) {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    for (const Piece& piece : buffer.pieces) write_piece(piece, buffer.dtype, version, memory(index).data());
  }
}

void Shards::poison_padding() {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const std::int64_t size = size_of(buffers_[index].dtype);
    Bytes poisoned = noise(guarded_[index].size());
    const Memory weights = memory(index);
    for (const Piece& piece : buffers_[index].pieces) {
      for_each_element(piece, [&](std::int64_t /*number*/, std::int64_t place) {
        std::memcpy(&poisoned[guard_ + place * size], &weights[place * size], size);
      });
    }
    std::ranges::copy(poisoned, guarded_[index].begin());
  }
}

bool Shards::untouched() const {
  return std::ranges::all_of(guarded_, [](const Bytes& bytes) { return bytes == noise(bytes.size()); });
}

std::string Shards::fault(Version version, const std::optional<Names>& only) const {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    const Bytes& actual = guarded_[index];
    Bytes expected = noise(actual.size());
    bool covered = !only;
    for (const Piece& piece : buffer.pieces) {
      if (only && std::ranges::count(*only, piece.tensor.name) == 0) continue;
      write_piece(piece, buffer.dtype, version, &expected[guard_]);
      covered = true;
    }
    // Of a buffer that the update has no tensor for, the padding may be zeroed or left alone.
    const std::int64_t size = size_of(buffer.dtype);
    for (const Interval& range : buffer.padding) {
      for (std::size_t at = guard_ + range.begin * size; at < guard_ + range.end * size; ++at) {
        if (covered || actual[at] == std::byte{0}) expected[at] = std::byte{0};
      }
    }
    if (const auto wrong = std::ranges::mismatch(actual, expected).in1; wrong != actual.end()) {
      return fmt::format("byte {} of the {} of {} is wrong", wrong - actual.begin() - static_cast<std::int64_t>(guard_),
                         buffer.bytes(), buffer.name);
    }
  }
  return {};
}

std::string hash_of(ConstMemory bytes) { return fmt::format("{:016x}", XXH64(bytes.data(), bytes.size(), 0)); }

}  // namespace reshard::test
