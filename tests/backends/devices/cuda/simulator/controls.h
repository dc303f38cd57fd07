#pragma once

#include <cstdint>

// What the simulated libcuda exports beyond CUDA's own functions.

/// With which it ends a process that breaks a rule.
constexpr int kViolationStatus = 70;

extern "C" {

/// One of "device bytes" and "pinned bytes" (held now), "ipc opens", "launches", "nccl groups", "pointer queries",
/// "device waits" (calls that may wait for the whole device, or block), "own allocations", and "queued" or "queued
/// WORK" (what has yet to end).
std::int64_t simulated_count(const char* what);

/// From now on one kind of wait passes at once, as though its caller had left it out; none, for "". An event that
/// follows WORK is queried by "query WORK", and waited for by a stream in "hold WORK". WORK is "caller" (anything on
/// the default stream), "taken" (the same, where streams wait for it too), "pack", "unpack", "local", "bounce",
/// "upload", "download", "digests" or "nccl". And "progress" has NCCL's calls seem to take effect at once.
void simulated_lie(const char* wait);

/// Queues a collective of the trainer's on `stream`. It goes on until the host waits for it.
void simulated_collective(void* stream);

/// Leaves an allocation its addresses, with nothing behind them, as an engine that sleeps does.
void simulated_unmap(const void* address);

/// Lets the simulator tell its own allocations from its caller's.
void simulated_allocation_counter(std::int64_t (*count)());
}
