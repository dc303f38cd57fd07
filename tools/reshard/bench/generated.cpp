#include "bench/generated.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/layout/tables.h"
#include "interface/quant_scheme.h"
#include "interface/support/fail.h"
#include "interface/support/hasher.h"

namespace reshard::cli {
namespace {

std::uint32_t bits_at(std::uint64_t key, std::int64_t position) {
  std::uint64_t mixed = (key + position) * 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9;
  return static_cast<std::uint32_t>(mixed >> 32);
}

/// The bits of an fp32 of either sign, with a random fraction and a magnitude in [2^-8, 1).
/// Such numbers are normal in every type, so rounding them is plain integer work.
std::uint32_t value_at(std::uint64_t key, std::int64_t position) {
  return (bits_at(key, position) & 0x83ffffffU) + ((127U - 8) << 23);
}

/// The low bits of an fp32's fraction that `dtype` has no room for.
int dropped_bits(DType dtype) {
  if (!is_castable(dtype)) fail("weights of type {} cannot be generated", to_string(dtype));
  return dtype == DType::f32 ? 0 : dtype == DType::bf16 ? 16 : 13;
}

/// To nearest, ties to even.
std::uint32_t rounded(std::uint32_t bits, int dropped) {
  return dropped == 0 ? bits : (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
}

std::uint32_t encoded(std::uint32_t bits, DType dtype) {
  if (dtype == DType::f16) return (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - ((127U - 15) << 23)) >> 13;
  return dtype == DType::bf16 ? bits >> 16 : bits;
}

/// Calls `visit(position in the tensor, position in the buffer)` for each element of `piece`.
template <class Visit>
void for_each_element(const Piece& piece, Visit visit) {
  const Strides tensor_strides = row_major(split_shape(piece.tensor.shape, piece.interleave));
  const std::int64_t columns = piece.box.empty() ? 1 : piece.box.back().size();
  const std::int64_t stride = piece.box.empty() ? 1 : piece.strides.back();
  for (std::int64_t row = 0; row < element_count(piece.box) / columns; ++row) {
    std::int64_t in_tensor = 0;
    std::int64_t in_buffer = piece.offset;
    std::int64_t rest = row * columns;
    for (std::size_t axis = piece.box.size(); axis-- > 0; rest /= piece.box[axis].size()) {
      in_tensor += (piece.box[axis].begin + rest % piece.box[axis].size()) * tensor_strides[axis];
      in_buffer += rest % piece.box[axis].size() * piece.strides[axis];
    }
    for (std::int64_t column = 0; column < columns; ++column) visit(in_tensor + column, in_buffer + column * stride);
  }
}

/// Calls `visit(element, its bits, position in the tensor)`, for a piece that came by way of type `master`.
template <class Visit>
void for_each_value(const Piece& piece, DType master, DType dtype, Memory memory, Visit visit) {
  const std::uint64_t key = Hasher().add(piece.tensor.name).digest();
  const int first = dropped_bits(master);
  const int second = dropped_bits(dtype);
  const auto run = [&]<class Word>(Word* words) {
    for_each_element(piece, [&](std::int64_t in_tensor, std::int64_t in_buffer) {
      const std::uint32_t bits = encoded(rounded(rounded(value_at(key, in_tensor), first), second), dtype);
      visit(words[in_buffer], static_cast<Word>(bits), in_tensor);
    });
  };
  if (dtype == DType::f32) return run(reinterpret_cast<std::uint32_t*>(memory.data()));
  run(reinterpret_cast<std::uint16_t*>(memory.data()));
}

/// A generated matrix in block FP8.
class Quantized {
 public:
  Quantized(const Tensor& matrix, DType master, bool power_of_two)
      : key_(Hasher().add(matrix.name).digest()),
        dropped_(dropped_bits(master)),
        columns_(matrix.shape[1]),
        multipliers_(element_count(kBlockFp8.scales_of(matrix).shape)) {
    for (std::int64_t row = 0; row < matrix.shape[0]; ++row) {
      float* largest = &multipliers_[block_of(row * columns_)];
      for (std::int64_t column = 0; column < columns_; ++column) {
        float& of_block = largest[column / fp8::kBlock];
        of_block = std::max(of_block, std::abs(value(row * columns_ + column)));
      }
    }
    for (float& one : multipliers_) one = power_of_two ? std::ldexp(1.0F, std::ilogb(448 / one)) : 448 / one;
  }

  /// No product is so small as to be subnormal.
  [[nodiscard]] std::uint8_t code(std::int64_t position) const {
    const auto bits = rounded(std::bit_cast<std::uint32_t>(value(position) * multipliers_[block_of(position)]), 20);
    return static_cast<std::uint8_t>((bits >> 24 & 0x80) | ((bits & 0x7fffffff) - ((127U - 7) << 23)) >> 20);
  }
  [[nodiscard]] std::uint32_t scale(std::int64_t block) const {
    return std::bit_cast<std::uint32_t>(1 / multipliers_[block]);
  }

 private:
  [[nodiscard]] float value(std::int64_t position) const {
    return std::bit_cast<float>(rounded(rounded(value_at(key_, position), dropped_), dropped_bits(DType::bf16)));
  }
  [[nodiscard]] std::int64_t block_of(std::int64_t position) const {
    return position / columns_ / fp8::kBlock * ceil_div(columns_, fp8::kBlock) + position % columns_ / fp8::kBlock;
  }

  std::uint64_t key_;
  int dropped_;
  std::int64_t columns_;
  std::vector<float> multipliers_;
};

}  // namespace

void generate(const RankBuffers& rank) {
  auto memory = rank.memory().begin();
  for (const Buffer& buffer : rank.layout().buffers(rank.rank())) {
    for (const Piece& piece : buffer.pieces) {
      for_each_value(piece, buffer.dtype, buffer.dtype, *memory,
                     [](auto& element, auto bits, std::int64_t) { element = bits; });
    }
    ++memory;
  }
  rank.fill_padding_with_noise();
}

void toggle_some(const RankBuffers& rank, double share) {
  const auto threshold = static_cast<std::uint64_t>(share * 0x1p32);
  auto memory = rank.memory().begin();
  for (const Buffer& buffer : rank.layout().buffers(rank.rank())) {
    const std::int64_t size = size_of(buffer.dtype);
    for (const Piece& piece : buffer.pieces) {
      const std::uint64_t key = ~Hasher().add(piece.tensor.name).digest();
      // The sign, since a change there outlasts any cast.
      for_each_element(piece, [&](std::int64_t in_tensor, std::int64_t in_buffer) {
        if (bits_at(key, in_tensor) < threshold) (*memory)[(in_buffer + 1) * size - 1] ^= std::byte{0x80};
      });
    }
    ++memory;
  }
}

void check_generated(const RankBuffers& rank, const Layout& source, bool power_of_two_scales) {
  const std::vector<DType> types = stored_types(source);
  std::unordered_map<std::string_view, DType> masters;
  for (const Tensor& tensor : source.tensors()) masters.emplace(tensor.name, types[masters.size()]);

  // By the name of the scales, which come after their matrix.
  std::unordered_map<std::string, Quantized> quantized;
  auto memory = rank.memory().begin();
  for (const Buffer& buffer : rank.layout().buffers(rank.rank())) {
    for (const Piece& piece : buffer.pieces) {
      const Tensor& tensor = piece.tensor;
      const auto check = [&](auto element, auto bits, std::int64_t position) {
        if (element == bits) return;
        fail<SystemError>("element {} of {} is {:#x} on target rank {}, and should be {:#x}", position, tensor.name,
                          element, rank.rank(), bits);
      };
      if (buffer.dtype == DType::f8_e4m3) {
        const Quantized& matrix =
            quantized
                .try_emplace(kBlockFp8.scales_of(tensor).name, tensor, masters.at(tensor.name), power_of_two_scales)
                .first->second;
        for_each_element(piece, [&](std::int64_t position, std::int64_t place) {
          check(static_cast<std::uint8_t>((*memory)[place]), matrix.code(position), position);
        });
      } else if (const auto matrix = quantized.find(tensor.name); matrix != quantized.end()) {
        for_each_element(piece, [&](std::int64_t block, std::int64_t place) {
          check(reinterpret_cast<const std::uint32_t*>(memory->data())[place], matrix->second.scale(block), block);
        });
      } else {
        for_each_value(piece, masters.at(tensor.name), buffer.dtype, *memory, check);
      }
    }
    for (const Interval& range : buffer.padding) {
      const Memory padding = memory->subspan(range.begin * size_of(buffer.dtype), range.size() * size_of(buffer.dtype));
      if (std::ranges::count(padding, std::byte{0}) != std::ssize(padding)) {
        fail<SystemError>("the padding of {} is not zero on target rank {}", buffer.name, rank.rank());
      }
    }
    ++memory;
  }
}

}  // namespace reshard::cli
