#include "support/transformed.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/core.h>

#include "support/random.h"

namespace reshard::test {
namespace {

using Floats = std::vector<float>;

constexpr std::int64_t kSide = 128;

struct FloatFormat {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] static FloatFormat of(DType dtype) {
    if (dtype == DType::f8_e4m3) return {4, 3};
    if (dtype == DType::f16) return {5, 10};
    return {8, dtype == DType::bf16 ? 7 : 23};
  }

  [[nodiscard]] float nearest(float value) const {
    const int exponent = std::max(2 - (1 << (exponent_bits - 1)), value == 0 ? 0 : std::ilogb(value));
    return std::ldexp(std::nearbyint(std::ldexp(value, fraction_bits - exponent)), exponent - fraction_bits);
  }

  /// Of the nearest number, or of the even one of two.
  [[nodiscard]] std::uint32_t bits_of(float value) const {
    const int least = 2 - (1 << (exponent_bits - 1));
    const int exponent = value == 0 ? least : std::max(least, std::ilogb(value));
    const auto steps =
        static_cast<std::uint32_t>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
    const std::uint32_t sign = std::signbit(value) ? 1U << (exponent_bits + fraction_bits) : 0;
    return sign + (static_cast<std::uint32_t>(exponent - least) << fraction_bits) + steps;
  }
};

float to_bf16(float value) {
  const std::uint32_t bits = FloatFormat::of(DType::bf16).bits_of(value) << 16;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

/// All are exact in the types that may hold them, and so are the sums of the factors' products.
Floats draw_values(const Tensor& tensor, bool in_fp8, Random& random) {
  std::int64_t count = 1;
  for (const std::int64_t size : tensor.shape) count *= size;
  Floats values(count);
  const bool is_factor = tensor.name.find(".lora_") != std::string::npos;
  for (float& value : values) {
    // Large values are rare, so that the parts of a block differ in their largest.
    int exponent = -12;
    while (exponent < -1 && random.one_in(3)) ++exponent;
    if (in_fp8) exponent = random.between(-9, 4);
    const int most = is_factor || in_fp8 ? 15 : 255;
    value = std::ldexp(static_cast<float>(random.between(-most, most)), is_factor ? -4 : exponent);
  }
  return values;
}

std::size_t block_of(const Tensor& matrix, std::size_t number) {
  const std::int64_t columns = matrix.shape[1];
  return number / columns / kSide * ((columns + kSide - 1) / kSide) + number % columns / kSide;
}

void add_adapter(Floats& values, const Tensor& matrix, const Floats& a, const Floats& b, float scale) {
  const std::size_t columns = matrix.shape[1];
  const std::size_t rank = a.size() / columns;
  for (std::size_t at = 0; at < values.size(); ++at) {
    float sum = 0;
    for (std::size_t k = 0; k < rank; ++k) sum += b[at / columns * rank + k] * a[k * columns + at % columns];
    if (scale != 0) values[at] += sum * scale;
  }
}

/// Returns the scales.
Floats scale_to_e4m3(Floats& values, const Tensor& matrix, bool power_of_two) {
  Floats per_block(values.empty() ? 0 : block_of(matrix, values.size() - 1) + 1);
  for (std::size_t at = 0; at < values.size(); ++at) {
    values[at] = to_bf16(values[at]);
    per_block[block_of(matrix, at)] = std::max(per_block[block_of(matrix, at)], std::abs(values[at]));
  }
  for (float& m : per_block) {
    if (m == 0) m = 448;
    m = power_of_two ? static_cast<float>(std::exp2(-std::ceil(std::log2(m / 448.0)))) : 448 / m;
  }
  for (std::size_t at = 0; at < values.size(); ++at) {
    values[at] = std::clamp(values[at] * per_block[block_of(matrix, at)], -448.0F, 448.0F);
  }
  for (float& m : per_block) m = 1 / m;
  return per_block;
}

bool has_scales(const Side& side, const Tensor& matrix) {
  return std::ranges::count(side.layout.tensors(), matrix.name + "_scale_inv", &Tensor::name) > 0;
}

/// Calls `visit` with the memory and the right bits of each element of `shards`, and its tensor and number.
template <class Visit>
void for_each_value(Shards& shards, const std::map<std::string, Floats>& tensors, Visit visit) {
  for (std::size_t index = 0; index < shards.buffers().size(); ++index) {
    const Buffer& buffer = shards.buffers()[index];
    const Memory memory = shards.memory(index);
    const std::int64_t size = size_of(buffer.dtype);
    for (const Piece& piece : buffer.pieces) {
      const Floats& values = tensors.at(piece.tensor.name);
      for_each_element(piece, [&](std::int64_t number, std::int64_t place) {
        visit(memory.subspan(place * size, size), FloatFormat::of(buffer.dtype).bits_of(values[number]), piece.tensor,
              number);
      });
    }
  }
}

}  // namespace

Transformed::Transformed(const Side& source, const Side& target, Version version, bool power_of_two_scales)
    : version_(version) {
  Random random(std::min(version, kNearlySettled));
  Random changes(version);
  for (const Tensor& tensor : source.layout.tensors()) {
    Floats& values = source_[tensor.name] = draw_values(tensor, has_scales(source, tensor), random);
    if (version <= kNearlySettled) continue;
    for (float& value : values) value = changes.one_in(100) ? -value : value;
  }
  target_ = source_;
  for (const std::vector<Buffer>& buffers : source.ranks) {
    for (const Buffer& buffer : buffers) {
      for (const Piece& piece : buffer.pieces) {
        if (piece.addend == 0) continue;
        const Floats& held = source_[piece.tensor.name];
        Floats& values = target_[piece.tensor.name];
        for_each_element(piece, [&](std::int64_t number, std::int64_t /*place*/) {
          values[number] = FloatFormat::of(buffer.dtype).nearest(held[number] + piece.addend);
        });
      }
    }
  }
  for (const Tensor& tensor : source.layout.tensors()) {
    const std::string& name = tensor.name;
    const bool adapted = source_.contains(name + ".lora_A");
    if (has_scales(source, tensor) == has_scales(target, tensor) && !adapted) continue;
    Floats& values = target_[name];
    if (has_scales(source, tensor)) {
      const Floats& scales = source_[name + "_scale_inv"];
      for (std::size_t at = 0; at < values.size(); ++at) values[at] *= scales[block_of(tensor, at)];
    }
    if (adapted) {
      add_adapter(values, tensor, source_[name + ".lora_A"], source_[name + ".lora_B"],
                  source_[name + ".lora_scale"][0]);
    }
    if (has_scales(target, tensor)) target_[name + "_scale_inv"] = scale_to_e4m3(values, tensor, power_of_two_scales);
  }
}

void Transformed::train(Fixture& fixture) const {
  fixture.train(version_);
  for (TestSource& source : fixture.sources) {
    for_each_value(source.shards, source_, [](Memory element, std::uint32_t bits, const Tensor&, std::int64_t) {
      std::memcpy(element.data(), &bits, element.size());
    });
  }
}

std::string Transformed::verdict(Fixture& fixture) const {
  std::string fault;
  for (const TestSource& source : fixture.sources) {
    if (source.holds != 0) return fmt::format("source rank {} is still held", source.rank());
  }
  for (TestSink& sink : fixture.sinks) {
    if (sink.version() != version_) return fmt::format("target rank {} has not committed", sink.rank());
    for_each_value(
        sink.shards, target_, [&](Memory element, std::uint32_t bits, const Tensor& tensor, std::int64_t number) {
          if (!fault.empty() || std::memcmp(element.data(), &bits, element.size()) == 0) return;
          fault = fmt::format("element {} of {} is wrong on target rank {}", number, tensor.name, sink.rank());
        });
  }
  return fault.empty() ? "right" : fault;
}

}  // namespace reshard::test
