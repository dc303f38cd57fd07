#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <reshard/options.h>
#include <reshard/sink.h>

namespace reshard {

/// A StagedSink takes an update into host memory while the engine serves, for swap() to put in later. An update writes
/// nothing to the sink that is wrapped, so one that fails leaves the engine's version whole. It costs one copy of the
/// rank's bytes.
///
/// With Options::delta, an update ends by reading the wrapped sink's weights(), on its own thread, and the swap writes
/// only what differs. So they must not be freed during an update. Nor may anything write them from then until the swap
/// has begun, the sink's own begin() included, unless has_weights() is false afterwards.
class StagedSink final : public Sink {
 public:
  /// `sink` must outlive this. `options` are those of the connection, of which `only`, `threads`, `delta` and `device`
  /// matter here. A connection with another `only` is refused.
  explicit StagedSink(Sink& sink, const Options& options = {});
  StagedSink(const StagedSink&) = delete;
  StagedSink& operator=(const StagedSink&) = delete;
  ~StagedSink() override;

  /// What swap() would put in. The next update discards it as soon as it begins.
  [[nodiscard]] std::optional<Version> staged() const;

  /// Once Connection::update has returned: calls begin(), take() and commit() of the wrapped sink, or its abort(), and
  /// returns the version. It involves no other process, and may be called on any thread; the next update waits for it.
  /// Throws InputError, and changes nothing, if no version is staged, or one other than `version`.
  Version swap(std::optional<Version> version = {}, Stream stream = nullptr);  // NOLINT(*-exception-escape)

  [[nodiscard]] const Layout& layout() const override;
  [[nodiscard]] int rank() const override;
  [[nodiscard]] std::span<const Memory> begin(Version version) override;
  void take(const TensorGroup& group) override;
  void commit(Version version) override;
  void abort(Aftermath aftermath) noexcept override;
  void check_subset(const std::optional<std::vector<std::string>>& only) const override;
  [[nodiscard]] bool serves_during_updates() const override { return true; }
  /// These two are the wrapped sink's. An update asks has_weights() on its own thread.
  [[nodiscard]] bool has_weights() const override;
  [[nodiscard]] std::span<const ConstMemory> weights() override;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace reshard
