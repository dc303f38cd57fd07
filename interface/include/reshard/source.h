// A ShardSource is one rank of a trainer: it says what it holds, and lends that memory for each update.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include <reshard/layout.h>

namespace reshard {

/// Names one state of the weights, such as the optimizer step.
using Version = std::int64_t;

/// The bytes of one buffer. An empty buffer may have no address.
using ConstMemory = std::span<const std::byte>;

/// Says where a trainer has one of its rank's buffers now. It is asked for each buffer in each update, so parameters
/// may move in between. It may throw, which fails that update on every process.
using BufferLookup = std::function<ConstMemory(const Buffer& buffer)>;

class ReadableSource;

/// One rank of a trainer, or of a checkpoint.
class ShardSource {
 public:
  virtual ~ShardSource() = default;

  /// The layout of the whole trainer. It must not change once connected.
  [[nodiscard]] virtual const Layout& layout() const = 0;
  [[nodiscard]] virtual int rank() const = 0;

  /// Waits until the weights have settled, and returns the memory of each of `layout().buffers(rank())`.
  /// The list and the bytes must stay as they are until release(); the next update may find them elsewhere.
  [[nodiscard]] virtual std::span<const ConstMemory> acquire(Version version) = 0;

  /// Every byte has been read. Throws if it can tell that they changed meanwhile, and no sink then commits.
  virtual void confirm() {}

  /// The weights may change again. Follows every acquire() that returned.
  virtual void release() noexcept {}

  /// For reshard's own checkpoint sources, which read files in place of lending memory.
  [[nodiscard]] virtual const ReadableSource* readable() const { return nullptr; }
};

}  // namespace reshard
