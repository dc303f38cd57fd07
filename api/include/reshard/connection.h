// A Connection joins a trainer to an engine, and runs each update. It is the place to start reading.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include <reshard/options.h>
#include <reshard/process_group.h>
#include <reshard/report.h>
#include <reshard/sink.h>
#include <reshard/source.h>
#include <reshard/stream.h>

namespace reshard {

/// One trainer joined to one engine replica. The constructor and update() are collective: every process
/// of the group calls them, and either all succeed or all throw the same Error. Only a lost process or a
/// missed deadline can break that rule, and then some process throws a PeerError.
class Connection {
 public:
  /// `sources` and `sinks` are the ranks that this process hosts: any number of each, or none. They must
  /// outlive the connection. Plans the update, and proves that it writes every target element exactly once.
  /// It quantises or dequantises where the two layouts differ in block FP8, and merges LoRA adapters that the target
  /// has no place for; see docs/fp8.md and docs/lora.md.
  Connection(const ProcessGroup& group, std::vector<ShardSource*> sources, std::vector<Sink*> sinks,
             const Options& options = {});
  Connection(Connection&& other) noexcept;
  Connection& operator=(Connection&& other) noexcept;
  ~Connection();

  /// Moves the sources' weights into the sinks, as `version`. Allocates nothing unless it fails, or
  /// has a ring to make anew.
  /// After an InputError or a SystemError it can be called again; after a PeerError it cannot.
  /// With a GPU, it waits for the work that is on `stream` once the sources and sinks have lent their memory, and all
  /// its own work is over when it returns.
  Report update(Version version, Stream stream = nullptr);

  /// Reads this process's sinks again, padding included, through Sink::weights. Throws a SystemError that names the
  /// tensor and the rank unless they hold what the last update wrote. It is not collective, and works after a
  /// PeerError.
  Audit audit(Stream stream = nullptr);

  /// What this process should tell its user: each slower way that it had to take, and why.
  [[nodiscard]] std::vector<std::string> warnings() const;

  /// How this process's bytes travel: "direct copies", "shared memory", "network", "CUDA IPC" or "NCCL".
  [[nodiscard]] std::set<std::string> transports() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace reshard
