#pragma once

#include <cstdint>
#include <vector>

#include <reshard/sink.h>
#include <reshard/source.h>

#include "resharder/agreement.h"
#include "resharder/emitter.h"
#include "resharder/staging.h"

namespace reshard {

/// The sources and sinks that one process hosts, each by ascending rank.
struct Endpoints {
  std::vector<ShardSource*> sources;
  std::vector<Sink*> sinks;
};

struct PhaseTimes {
  Seconds prepare{};
  Seconds stream{};
  Seconds commit{};
};

/// Takes one process's sources and sinks through the phases of each update: prepare, stream, verify and
/// commit. The processes agree after preparing, after streaming and after committing, and nowhere else.
class Updater {
 public:
  /// Keeps references to the schedule, the endpoints' objects, the device and the agreement.
  Updater(const Schedule& schedule, Endpoints endpoints, Wiring wiring, Device& device, Agreement& agreement);

  PhaseTimes update(Version version);

  [[nodiscard]] std::int64_t staging_bytes() const { return staging_.bytes(); }

 private:
  /// What a source or sink said at connect time.
  struct Promise {
    std::string name;  // "source rank 3"
    Layout layout;
    int rank;
    const LocalRanks::Rank* buffers;
  };

  void acquire_sources(Version version);
  void begin_sinks(Version version);
  void release_sources() noexcept;
  void abort_sinks(Aftermath aftermath) noexcept;

  Endpoints endpoints_;
  Agreement& agreement_;
  std::vector<Promise> source_promises_;
  std::vector<Promise> sink_promises_;
  std::vector<std::int64_t> sizes_;  ///< Of each numbered buffer, in bytes.
  std::vector<Location> locations_;
  Staging staging_;
  Emitter emitter_;
  std::size_t acquired_ = 0;
  std::size_t begun_ = 0;
};

}  // namespace reshard
