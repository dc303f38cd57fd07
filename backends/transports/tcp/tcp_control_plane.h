#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <poll.h>

#include "backends/transports/tcp/message_socket.h"
#include "interface/transport.h"

namespace reshard::tcp {

/// A control plane over stream sockets that someone else has connected, between process 0 and each other process.
/// That is all that collectives need. A socket closes with its process, so a death is noticed at once, and process 0
/// passes the news on.
class TcpControlPlane final : public ControlPlane {
 public:
  struct Hooks {
    /// Asked now and then during waits. If it says yes, this process leaves the group.
    std::function<bool()> interrupted;
    std::function<std::unique_ptr<Transport>(const NetworkNeeds&)> open_network;
  };

  struct Ending {
    std::string reason;
    bool is_sudden = false;  ///< A process went without a word, as in a death.
  };

  /// `names` has one for each process. Process 0 has the sockets to processes 1, 2 and so on; the others have one.
  TcpControlPlane(int process, std::vector<std::string> names, std::vector<Descriptor>&& sockets, Hooks hooks);

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return static_cast<int>(names_.size()); }
  [[nodiscard]] std::string name_of(int process) const override { return names_.at(process); }

  [[nodiscard]] bool send(int peer, std::string_view message, Deadline deadline) override;
  [[nodiscard]] bool try_receive(int peer, std::string& message, Deadline deadline) override;
  void watch() override;
  [[nodiscard]] std::unique_ptr<Transport> open_network(const NetworkNeeds& needs) override {
    return hooks_.open_network(needs);
  }

  /// Ends the group. From now on every process throws a PeerError with the first `reason` that it learns.
  void leave(std::string reason);
  /// Whether the group has ended, as far as can be known at once.
  [[nodiscard]] const std::optional<Ending>& ending();

 private:
  [[nodiscard]] MessageSocket& socket_to(int peer);
  void notice_interruption();
  void notice_ending(int peer);
  void notice_endings();
  void fail_if_left() const;

  int process_;
  std::vector<std::string> names_;
  Hooks hooks_;
  std::map<int, MessageSocket> sockets_;
  std::vector<pollfd> polled_;  ///< In the order of `sockets_`.
  Deadline next_watch_;
  std::optional<Ending> ending_;
};

}  // namespace reshard::tcp
