// Options tune how a Connection moves the weights.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace reshard {

enum class TransportChoice : std::uint8_t {
  automatic,      ///< Shared memory or CUDA IPC on a host, and the network or NCCL between hosts.
  shared_memory,  ///< Fails unless all processes are on one host.
  network,        ///< The process group's own transport, such as MPI, even on one host and between GPUs.
  nccl,           ///< Between any two GPUs, even on one host. Fails where that cannot be had.
};

/// Every process must give the same options, but for `threads`, `timeout` and `device`.
struct Options {
  /// How much travels at a time, from 64 bytes to 1 GiB. The default suits the transport and the model.
  std::optional<std::int64_t> bucket_bytes = {};
  /// How much Sink::take gets at a time, unless one buffer, or buffers that belong together, need more.
  std::int64_t group_bytes = std::int64_t{16} << 20;
  TransportChoice transport = TransportChoice::automatic;
  /// Threads that copy, the caller's included. The default is this process's share of the cores that it may use.
  std::optional<int> threads = {};
  /// How long this process waits for others at the end of a phase of connecting or updating. Streaming is timed
  /// from its start, so this must be longer than it takes to move the whole model.
  std::chrono::duration<double> timeout = std::chrono::minutes(5);
  /// Update only the logical tensors with these names, and ignore all others on both sides.
  std::optional<std::vector<std::string>> only = {};
  /// Commit only if each target rank's digest of what it wrote is the senders' digest of what they packed for it.
  bool digest = true;
  /// Before each update, read all replicas in the source, and refuse it if they differ.
  bool compare_replicas = false;
  /// Send only what has changed since the last update. Both ends keep all that passes between them in host memory.
  bool delta = false;
  /// When quantising to block FP8, round each scale up to a power of two.
  bool power_of_two_scales = false;
  /// Tensors that are not expected to change, such as a base model's under LoRA. An update leaves them out if the
  /// digests of both sides show that none has, and otherwise sends them all. It applies to what is written in place.
  std::vector<std::string> frozen = {};
  /// The CUDA ordinal of the GPU that does this process's copying. In each update, each of its buffers may then be on
  /// that GPU or on the host. Without one, all must be on the host.
  std::optional<int> device = {};
  /// The most GPU memory that a process's buckets take, from 2 MiB. LoRA's factors and FP8's scales may take as much
  /// again.
  std::int64_t device_bytes = std::int64_t{512} << 20;
  /// If not, that memory and the groups' are freed after each update, and the next allocates them again.
  bool keep_device_memory = true;
};

}  // namespace reshard
