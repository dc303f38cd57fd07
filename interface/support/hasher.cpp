#include "interface/support/hasher.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reshard {

void Hasher::add_bytes(const void* data, std::size_t size) { state_ = XXH3_64bits_withSeed(data, size, state_); }

}  // namespace reshard
