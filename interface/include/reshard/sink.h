// A Sink is one rank of an engine: it lends memory for the new weights, and hears when they have all arrived.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/error.h>
#include <reshard/layout.h>
#include <reshard/source.h>
#include <reshard/stream.h>

namespace reshard {

/// The bytes of one buffer. An empty buffer may have no address.
using Memory = std::span<std::byte>;

/// Complete buffers in one flat stretch of memory, each starting on a multiple of 64 bytes.
struct TensorGroup {
  struct Entry {
    std::string_view name;
    DType dtype = DType::f32;
    std::span<const std::int64_t> shape;
    std::size_t index = 0;  ///< Its place in `layout().buffers(rank())`.
    ConstMemory bytes;      ///< Part of `flat`.
  };

  ConstMemory flat;
  std::span<const Entry> entries;
  /// A copy of this keeps `flat` mapped, even beyond the connection's life. It does not keep its bytes from changing.
  std::shared_ptr<const void> owner = {};
  bool is_on_device = false;       ///< Whether `flat` is in the memory of `device`, which the host cannot read.
  std::optional<int> device = {};  ///< Options::device.
  Stream stream = nullptr;         ///< The update's. Work that take() queues on it may go on reading `flat`.
};

/// What a failed update leaves in a sink.
enum class Aftermath : std::uint8_t {
  untouched,   ///< No byte was written: the earlier version is whole.
  incomplete,  ///< The weights are of no version, and must not be served.
};

/// One rank of an engine. An update calls begin(), take() for each group, and then commit() or
/// abort(), all on the thread that called Connection::update.
class Sink {
 public:
  virtual ~Sink() = default;

  /// The layout of the whole engine. It must not change once connected.
  [[nodiscard]] virtual const Layout& layout() const = 0;
  [[nodiscard]] virtual int rank() const = 0;

  /// What the errors of an audit call this rank.
  [[nodiscard]] virtual std::string rank_name() const { return "target rank " + std::to_string(rank()); }

  /// Returns the memory of each of `layout().buffers(rank())`, valid until the update ends. Entries for
  /// Delivery::tensors are ignored, and a sink with only those may return an empty list.
  [[nodiscard]] virtual std::span<const Memory> begin(Version version) = 0;

  /// Receives buffers with Delivery::tensors, in the layout's order. The memory is reused on return.
  virtual void take(const TensorGroup& /*group*/) {
    throw InputError("the layout asks for Delivery::tensors, but the sink does not override take()");
  }

  /// Whether take() can read GPU memory. Groups are assembled on the connection's GPU if all the process's sinks can.
  [[nodiscard]] virtual bool takes_on_device() const { return false; }

  /// Memory of its own for groups to be assembled in, such as memory that it shares with an engine, or nothing. It has
  /// `bytes`, starts on a multiple of 64, and outlasts the connection. Asked when connecting, if it is the only sink.
  [[nodiscard]] virtual Memory lend_for_groups(std::int64_t /*bytes*/) { return {}; }

  /// When connecting: throws InputError if it cannot take updates with this Options::only.
  virtual void check_subset(const std::optional<std::vector<std::string>>& /*only*/) const {}

  /// Whether its engine goes on serving from begin() to commit(). That time then does not count as a pause.
  [[nodiscard]] virtual bool serves_during_updates() const { return false; }

  /// Every byte has landed on every rank. This is the place to rebuild derived state.
  virtual void commit(Version version) = 0;

  /// The update failed on some rank. Also follows commit(), if that threw here or on another rank.
  virtual void abort(Aftermath aftermath) noexcept = 0;

  /// False if the engine has dropped its weights to sleep, started with dummy ones, or was left incomplete. It then
  /// gets every byte, and an update of only some tensors is refused. Asked just before begin().
  [[nodiscard]] virtual bool has_weights() const { return true; }

  /// Where each of `layout().buffers(rank())` is between updates. An entry is empty if the engine does not keep that
  /// buffer as it was delivered. It is for Connection::audit, and for a StagedSink with deltas.
  [[nodiscard]] virtual std::span<const ConstMemory> weights() { return {}; }
};

/// What an audit has found to be as it was written.
struct Audit {
  Version version = 0;
  std::int64_t bytes = 0;            ///< Of the buffers that were read.
  std::vector<std::string> skipped;  ///< The buffers that a sink did not show, or that the updates leave out.
};

}  // namespace reshard
