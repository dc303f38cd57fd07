#include "fuzz/conversation.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include <sys/socket.h>

#include <reshard/connection.h>
#include <reshard/memory.h>

#include "api/connect/assembly.h"
#include "backends/transports/tcp/tcp_control_plane.h"

namespace reshard::test {
namespace {

struct Topic {
  std::string_view name;
  int listener;            ///< The process that is real.
  std::string_view terms;  ///< Of the contribution that the input replaces. If empty, it is the whole stream.
};

constexpr std::array kTopics{
    Topic{"wire-reports", 0, ""},
    Topic{"wire-results", 1, ""},
    Topic{"wire-peer", 0, "sharing the ranks"},
    Topic{"wire-buffer-lists", 0, "comparing layouts"},
    Topic{"wire-layouts", 0, "collecting layouts"},
};

constexpr Seconds kHang = std::chrono::minutes(1);
constexpr std::size_t kFrameHeaderBytes = 16;

std::string frame_of(std::string_view message) {
  const std::array<std::uint64_t, 2> header{0, message.size()};
  return std::string(reinterpret_cast<const char*>(header.data()), kFrameHeaderBytes) + std::string(message);
}

/// A plane over a socket that reports each message that it sends.
class TappedPlane final : public ControlPlane {
 public:
  TappedPlane(int process, Descriptor socket, std::function<void(std::string_view)> on_send)
      : plane_(process, {"first", "second"}, only(std::move(socket)), {[] { return false; }, {}}),
        on_send_(std::move(on_send)) {}

  [[nodiscard]] int process() const override { return plane_.process(); }
  [[nodiscard]] int processes() const override { return plane_.processes(); }
  bool send(int peer, std::string_view message, Deadline deadline) override {
    const bool is_sent = plane_.send(peer, message, deadline);
    on_send_(message);
    return is_sent;
  }
  bool try_receive(int peer, std::string& message, Deadline deadline) override {
    return plane_.try_receive(peer, message, deadline);
  }
  /// No update is run.
  std::unique_ptr<Transport> open_network(const NetworkNeeds& /*needs*/) override { return nullptr; }

 private:
  static std::vector<Descriptor> only(Descriptor socket) {
    std::vector<Descriptor> sockets;
    sockets.push_back(std::move(socket));
    return sockets;
  }

  tcp::TcpControlPlane plane_;
  std::function<void(std::string_view)> on_send_;
};

std::pair<Descriptor, Descriptor> connected_sockets() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) std::abort();
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

/// Both processes have a source rank, and the second has the target.
void converse(const std::shared_ptr<ControlPlane>& plane) {
  const Tensor tensor{"w", {4, 6}};
  const std::int64_t process = plane->process();
  const Box rows{{2 * process, 2 * process + 2}, {0, 6}};
  Collective collective(*plane, kHang);
  const Layout own({std::vector{Buffer::holding(tensor, rows, DType::f32)}});
  MemorySource source(Layout::from_json(assemble_layout(collective, {{process, own}})), plane->process(), {});
  MemorySink sink(Layout({std::vector{Buffer::holding(tensor, whole(tensor.shape), DType::bf16)}}), 0, {});
  const Connection connection(group_over(plane), {&source}, std::vector<Sink*>(process, &sink),
                              {.transport = TransportChoice::network, .threads = 1, .timeout = kHang});
  std::array<std::uint64_t, 2> figures{1, 2};
  collective.all_reduce("adding up", nullptr, std::span<std::uint64_t>(figures), collective.deadline());
  static_cast<void>(collective.all_gather_records<std::uint64_t>("listing", figures));
}

std::vector<std::string> record(int speaker) {
  std::array<std::vector<std::string>, 2> said;
  const auto run = [&](int process, Descriptor socket) {
    converse(std::make_shared<TappedPlane>(process, std::move(socket),
                                           [&, process](std::string_view text) { said[process].emplace_back(text); }));
  };
  auto [first, second] = connected_sockets();
  std::thread other(run, 1, std::move(second));
  run(0, std::move(first));
  other.join();
  return said[speaker];
}

class Conversation final : public FuzzTarget {
 public:
  explicit Conversation(const Topic& topic) : topic_(topic) {
    const std::string opening = fmt::format("0{}:{}", topic.terms.size(), topic.terms);
    for (const std::string& message : record(1 - topic.listener)) {
      if (topic.terms.empty()) {
        seed_ += frame_of(message);
      } else if (message.starts_with(opening)) {
        seed_ = message.substr(message.find(':', opening.size()) + 1);
      } else {
        (seed_.empty() ? before_ : after_) += frame_of(message);
      }
    }
  }

  [[nodiscard]] const std::string& seed() const override { return seed_; }

  [[nodiscard]] bool accepts(std::string_view input) override {
    const std::string report = fmt::format("0{}:{}{}:{}", topic_.terms.size(), topic_.terms, input.size(), input);
    const std::string stream = topic_.terms.empty() ? std::string(input) : before_ + frame_of(report) + after_;
    std::string_view rest = stream;
    std::pair<Descriptor, Descriptor> ends = connected_sockets();
    // A frame at a time, as a peer speaks only when it has been answered.
    const auto speak = [&, socket = ends.second.get()](std::string_view /*heard*/) {
      for (std::array<char, 4096> heard{}; ::recv(socket, heard.data(), heard.size(), MSG_DONTWAIT) > 0;) continue;
      std::array<std::uint64_t, 2> header{1, 0};
      if (rest.size() >= kFrameHeaderBytes) std::memcpy(header.data(), rest.data(), kFrameHeaderBytes);
      const bool is_message = header[0] == 0 && header[1] <= rest.size() - kFrameHeaderBytes;
      const std::size_t length = is_message ? kFrameHeaderBytes + header[1] : rest.size();
      if (::send(socket, rest.data(), length, MSG_DONTWAIT | MSG_NOSIGNAL) != static_cast<ssize_t>(length) ||
          !is_message) {
        ::shutdown(socket, SHUT_WR);
      }
      rest.remove_prefix(length);
    };
    const auto plane = std::make_shared<TappedPlane>(topic_.listener, std::move(ends.first), speak);
    if (topic_.listener == 0) speak("");
    try {
      converse(plane);
    } catch (const Error&) {
      return false;
    }
    return true;
  }

 private:
  Topic topic_;
  std::string before_;
  std::string seed_;
  std::string after_;
};

}  // namespace

std::vector<std::string_view> conversation_targets() {
  std::vector<std::string_view> names(kTopics.size());
  std::ranges::transform(kTopics, names.begin(), &Topic::name);
  return names;
}

std::unique_ptr<FuzzTarget> conversation_for(std::string_view target) {
  const auto* topic = std::ranges::find(kTopics, target, &Topic::name);
  return topic == kTopics.end() ? nullptr : std::make_unique<Conversation>(*topic);
}

}  // namespace reshard::test
