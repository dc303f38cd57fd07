#include "interface/digest.h"

#include <fmt/core.h>

#include <reshard/layout.h>

namespace reshard {

std::string to_string(Digest digest) { return fmt::format("1:{:08x}{:08x}", digest.high, digest.low); }

std::uint64_t digest::key_of(const Tensor& tensor) {
  std::uint64_t key = mix(tensor.name.size());
  for (const char byte : tensor.name) key = mix(key + static_cast<unsigned char>(byte));
  for (const std::int64_t size : tensor.shape) key = mix(key + size);
  return key;
}

}  // namespace reshard
