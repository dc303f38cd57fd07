#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include <reshard/connection.h>
#include <reshard/memory.h>

#include "interface/readable_source.h"
#include "support/shards.h"

namespace reshard::test {

using Ranks = std::vector<std::vector<Buffer>>;

/// A trainer or an engine.
struct Side {
  /// Rank r runs on process r mod n. The reference goes by `buffers`, and not by what Layout made of them.
  explicit Side(Ranks buffers);
  explicit Side(const Layout& described);

  /// The same, with rank r on `hosts[r mod hosts.size()]`.
  [[nodiscard]] Side on(std::vector<int> hosts) const;

  Layout layout;
  Ranks ranks;
  std::vector<int> processes;
  bool on_demand = false;  ///< Of a trainer: its ranks are OnDemand.
};

class TestSource final : public MemorySource {
 public:
  TestSource(const Side& side, int rank);

  [[nodiscard]] const Layout& layout() const override { return claimed; }
  [[nodiscard]] std::span<const ConstMemory> acquire(Version version) override;
  void release() noexcept override { --holds; }

  Shards shards;
  Layout claimed;
  std::function<void()> on_acquire = [] {};
  std::function<void(std::size_t buffer)> on_read = [](std::size_t) {};
  int holds = 0;  ///< Calls of acquire() that release() has yet to follow.
};

/// Gives out the bytes of another source a stretch at a time, as a checkpoint on disk does.
class OnDemand final : public ReadableSource {
 public:
  explicit OnDemand(TestSource& source) : source_(source) {}

  [[nodiscard]] const Layout& layout() const override { return source_.layout(); }
  [[nodiscard]] int rank() const override { return source_.rank(); }
  void read(std::size_t buffer, std::int64_t offset, Memory into) const override;

 private:
  TestSource& source_;
};

/// Throws if a group breaks a promise of TensorGroup or of Sink::take.
class TestSink final : public MemorySink {
 public:
  TestSink(const Side& side, int rank);

  [[nodiscard]] const Layout& layout() const override { return claimed; }
  [[nodiscard]] std::span<const Memory> begin(Version version) override;
  void take(const TensorGroup& group) override;
  void commit(Version version) override;

  Shards shards;
  Layout claimed;
  std::function<void()> on_begin = [] {};
  std::function<void(const TensorGroup&)> on_take = [](const TensorGroup&) {};
  std::function<void()> on_commit = [] {};

 private:
  std::size_t next_ = 0;  ///< One past the last buffer taken.
};

/// The ranks of both sides that one process hosts.
struct Fixture {
  Fixture(const Side& source, const Side& target, const ProcessGroup& processes = ProcessGroup::alone());

  [[nodiscard]] std::vector<ShardSource*> source_list();
  [[nodiscard]] std::vector<Sink*> sink_list();
  [[nodiscard]] Connection connect(const Options& options = {});

  /// Moves all memory, gives the sources the weights of `version`, and fills the sinks with noise.
  void train(Version version);
  /// "right" if every sink has committed `version` and holds it, and every source is released; else the fault.
  [[nodiscard]] std::string verdict(Version version) const;
  /// Trains, updates, and gives the verdict.
  [[nodiscard]] std::string update(Connection& connection, Version version);
  [[nodiscard]] bool untouched() const;

  ProcessGroup group;
  std::deque<TestSource> sources;
  std::deque<OnDemand> readers;
  std::deque<TestSink> sinks;
  std::optional<Names> only;
};

/// Two, and with deltas two more that change little.
[[nodiscard]] std::vector<Version> versions_for(const Options& options);

/// Connects, and updates to each of those. Returns the verdict of the first that is not right, or "right".
[[nodiscard]] std::string sync(const Side& source, const Side& target, const Options& options = {},
                               const ProcessGroup& group = ProcessGroup::alone());

}  // namespace reshard::test
