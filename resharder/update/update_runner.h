#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <reshard/report.h>
#include <reshard/sink.h>
#include <reshard/source.h>

#include "interface/overflow.h"
#include "resharder/collective/collective.h"
#include "resharder/digest/frozen_check.h"
#include "resharder/digest/replica_check.h"
#include "resharder/digest/verifier.h"
#include "resharder/update/emitter.h"
#include "resharder/update/overlap_check.h"
#include "resharder/update/transform_runner.h"

namespace reshard {

/// The sources and sinks that one process hosts, each by ascending rank.
struct Endpoints {
  std::vector<ShardSource*> sources;
  std::vector<Sink*> sinks;
};

/// Takes one process's sources and sinks through the phases of each update: prepare, stream, verify and
/// commit. The processes agree after preparing, after streaming, which verifies, and after committing; a transform adds
/// an agreement for each of its exchanges.
class UpdateRunner {
 public:
  /// Keeps references to the schedule, the endpoints' objects, the channels, the device, the collective and the
  /// `transforms`. If there are any, the schedule is for their layout.
  UpdateRunner(const Schedule& schedule, Endpoints endpoints, const Channels& channels, Device& device,
               Collective& collective, std::optional<ReplicaCheck> replica_check = {},
               TransformRunner* transforms = nullptr);

  /// The report lacks the connection's threads and memory.
  Report update(Version version, Stream stream = nullptr);
  /// Involves no other process.
  Audit audit(Stream stream = nullptr);
  /// Frees the GPU memory in which groups are assembled. The next update allocates it again.
  void release_groups() noexcept { group_buffers_.release(); }

  [[nodiscard]] Footprint footprint() const { return group_buffers_.footprint(); }

 private:
  /// What a source or sink said at connect time.
  struct EndpointInfo {
    std::string name;  // "source rank 3"
    Layout layout;
    int rank;
    const LocalRanks::Rank* buffers;
    std::size_t own_buffers;  // Those after them are computed.
  };

  /// A collective's terms, kept off the heap until the next call.
  [[nodiscard]] std::string_view terms_of(std::string_view phase, Version version);
  /// Collective. Returns when this process's engine stopped serving, if it has.
  [[nodiscard]] std::optional<Clock::time_point> prepare(Version version, Stream stream);
  void acquire_sources(Version version);
  void begin_sinks(Version version);
  /// `locations` are those of the first so many buffers.
  [[nodiscard]] Binding binding_of(std::span<const Location> locations, Stream stream) const;
  /// The source or sink with the numbered buffer, and that buffer.
  [[nodiscard]] std::pair<const EndpointInfo*, const LocalBuffer*> find(std::size_t number) const;
  [[nodiscard]] std::string name_of(std::size_t number) const;
  [[noreturn]] void refuse(const OverflowError& error) const;
  /// Collective. All of them, or all but that of the frozen tensors.
  [[nodiscard]] std::span<const Pass> choose_passes();
  void stream_and_verify(Version version, std::span<const Pass> passes, Report& report);
  void commit_sinks(Version version, std::optional<Clock::time_point> paused_since, Report& report);
  void release_sources() noexcept;

  const Schedule& schedule_;
  Endpoints endpoints_;
  Device& device_;
  Collective& collective_;
  TransformRunner* transforms_;
  std::vector<EndpointInfo> source_infos_;
  std::vector<EndpointInfo> sink_infos_;
  std::vector<std::int64_t> sizes_;  ///< Of each numbered buffer, in bytes.
  std::vector<Location> locations_;
  OverlapCheck overlap_check_;
  GroupBuffers group_buffers_;
  Emitter emitter_;
  std::optional<ReplicaCheck> replica_check_;
  std::optional<DigestVerifier> verifier_;
  std::optional<FrozenCheck> frozen_check_;
  std::optional<Version> committed_;  ///< What this connection has left in the sinks.
  Clock::duration waited_{};          ///< For other processes, in this update.
  std::array<char, 64> terms_{};
  std::size_t acquired_ = 0;
  std::size_t begun_ = 0;
};

}  // namespace reshard
