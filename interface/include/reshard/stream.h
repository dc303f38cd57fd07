#pragma once

struct CUstream_st;

namespace reshard {

/// A cudaStream_t or CUstream. Null is the legacy default stream, which is also PyTorch's default.
using Stream = CUstream_st*;

}  // namespace reshard
