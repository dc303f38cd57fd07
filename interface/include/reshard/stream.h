#pragma once

struct CUstream_st;

namespace reshard {

/// A Stream is a cudaStream_t or CUstream. Null is the legacy default stream, which is also PyTorch's default.
using Stream = CUstream_st*;

}  // namespace reshard
