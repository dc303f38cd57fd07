// What the Python package builds on: a control plane over sockets, and layouts that are joined from each rank's own.

#include <array>
#include <atomic>
#include <thread>

#include <sys/socket.h>

#include "api/connect/assembly.h"
#include "backends/transports/tcp/tcp_control_plane.h"
#include "backends/transports/tcp/tcp_transport.h"
#include "interface/layout/join.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

using Plane = std::unique_ptr<tcp::TcpControlPlane>;
using Outcomes = std::vector<std::string>;

constexpr int kProcesses = 3;
constexpr Seconds kTimeout = std::chrono::minutes(1);

/// Runs `body` on a thread for each process. Process 1 is interrupted once `interrupted` is set.
Outcomes over_sockets(const std::function<std::string(Plane&)>& body, const std::atomic<bool>& interrupted = false) {
  std::vector<std::vector<Descriptor>> ends(kProcesses);
  for (int peer = 1; peer < kProcesses; ++peer) {
    std::array<int, 2> pair{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) == 0);
    ends[0].emplace_back(pair[0]);
    ends[peer].emplace_back(pair[1]);
  }
  std::vector<Plane> planes(kProcesses);
  Outcomes outcomes(kProcesses);
  std::vector<std::jthread> threads(kProcesses);
  for (int process = 0; process < kProcesses; ++process) {
    planes[process] = std::make_unique<tcp::TcpControlPlane>(
        process, std::vector<std::string>{"first", "second", "third"}, std::move(ends[process]),
        tcp::TcpControlPlane::Hooks{[&, process] { return process == 1 && interrupted; }, {}});
    threads[process] =
        std::jthread([&, process] { outcomes[process] = outcome_of([&] { return body(planes[process]); }); });
  }
  threads.clear();
  return outcomes;
}

TEST_CASE("messages far longer than a socket's buffer arrive whole, even from a process that has ended since") {
  const auto text_of = [](int process) { return std::string(1'000'003UL * process, static_cast<char>('a' + process)); };
  CHECK(over_sockets([&](Plane& plane) {
          const auto texts = Collective(*plane, kTimeout).all_gather("talking", text_of(plane->process()));
          plane.reset();
          return texts == std::vector{text_of(0), text_of(1), text_of(2)} ? "right" : "wrong";
        }) == Outcomes(kProcesses, "right"));
}

TEST_CASE("a process that is gone is named to those that stream, with no wait for the deadline") {
  const std::string gone = "PeerError: third is gone: its connection broke off";
  CHECK(over_sockets([](Plane& plane) {
          if (plane->process() == 2) plane.reset();
          static_cast<void>(wait_until(after(kTimeout), [&] { return !plane || (plane->watch(), false); }));
          return "";
        }) == Outcomes{gone, gone, ""});
}

TEST_CASE("an interrupted process says so to all") {
  CHECK(over_sockets(
            [](Plane& plane) {
              std::string message;
              const auto heard = [&] { return plane->try_receive(plane->process() == 0 ? 2 : 0, message, {}); };
              return wait_until(after(kTimeout), heard) ? message : "silence";
            },
            true) == Outcomes(kProcesses, "PeerError: second was interrupted"));
}

/// A transport with two slots of `bytes` each, whose only peer is at the other end of `socket`.
std::unique_ptr<tcp::TcpTransport> transport_over(int socket, std::size_t bytes) {
  static const ProcessGroup kAlone = ProcessGroup::alone();
  auto transport = std::make_unique<tcp::TcpTransport>(control_of(kAlone), NetworkNeeds{2, bytes, {}, {7}});
  std::vector<Descriptor> sockets;
  sockets.emplace_back(socket);
  transport->start(std::move(sockets));
  return transport;
}

std::string await_bucket(Transport& transport, int slot) {
  return outcome_of([&] {
    std::span<const std::byte> bucket;
    const bool has_arrived =
        wait_until(after(kTimeout), [&] { return !(bucket = transport.arrived(7, slot)).empty(); });
    return has_arrived ? std::string(reinterpret_cast<const char*>(bucket.data()), bucket.size()) : "silence";
  });
}

TEST_CASE("buckets of any length up to the expected one cross a socket both ways at once, and in order") {
  constexpr std::size_t kBytes = 1'000'003;
  std::array<int, 2> pair{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) == 0);
  std::array<std::string, 2> texts;
  const std::array ends{transport_over(pair[0], kBytes), transport_over(pair[1], kBytes)};
  for (int round = 0; round < kMaxSlots + 1; ++round) {
    texts = {std::string(round == 0 ? kBytes : round, 'a'), std::string(kBytes / (round + 1), 'b')};
    for (const auto& end : ends) {
      for (const int slot : {1, 0}) end->send(7, slot, std::as_bytes(std::span(texts[slot])));
      for (const int slot : {0, 1}) end->expect(7, slot, kBytes);
    }
    for (const auto& end : ends) {
      CHECK((await_bucket(*end, 0) == texts[1] && await_bucket(*end, 1) == texts[0]));
      REQUIRE(wait_until(after(kTimeout), [&] { return end->released(7, 0) && end->released(7, 1); }));
    }
  }
}

TEST_CASE("a bucket that is empty, too long or cut short is an error, and the one before it still arrives") {
  const auto [length, cause] =
      GENERATE(table<std::uint64_t, int>({{0, EBADMSG}, {17, EBADMSG}, {~0ULL, EBADMSG}, {16, ECONNRESET}}));
  std::array<int, 2> pair{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) == 0);
  const auto transport = transport_over(pair[0], 16);
  const std::array<std::uint64_t, 4> stream{8, 0x6161616161616161, length, 0};
  REQUIRE(::send(Descriptor(pair[1]).get(), stream.data(), sizeof(stream), 0) == sizeof(stream));
  for (const int slot : {0, 1}) transport->expect(7, slot, 16);
  CHECK(await_bucket(*transport, 1) ==
        "PeerError: the link to process 7 failed: " + std::generic_category().message(cause));
  CHECK(await_bucket(*transport, 0) == "aaaaaaaa");
}

TEST_CASE("a layout assembled from each rank's own has the same buffers") {
  for (int seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, kProcesses);
    const Layout& layout = (seed % 2 == 0 ? pairing.source : pairing.target).layout;
    CHECK(over_sockets([&](Plane& plane) {
            std::map<int, Layout> own;
            for (int rank = kProcesses - 1 - plane->process(); rank < layout.ranks(); rank += kProcesses) {
              own.emplace(rank, Layout(Ranks{layout.buffers(rank)}));
            }
            Collective collective(*plane, kTimeout);
            const Layout joined = Layout::from_json(assemble_layout(collective, own));
            for (int rank = 0; rank < layout.ranks(); ++rank) {
              if (joined.buffers(rank) != layout.buffers(rank)) return "wrong";
            }
            return "right";
          }) == Outcomes(kProcesses, "right"));
  }
}

TEST_CASE("ranks with one buffer list need to give only their shardings") {
  const Tensor tensor{"a", {5, 2}};
  const Ranks ranks{{Buffer::holding(tensor, {{0, 5}, {0, 1}}, DType::f32)},
                    {Buffer::holding(tensor, {{0, 5}, {1, 2}}, DType::f32)},
                    {Buffer::holding(tensor, {{0, 0}, {0, 0}}, DType::f32)}};
  const Layout first(Ranks{ranks[0]});
  std::vector<OwnLayout> own;
  for (const std::vector<Buffer>& buffers : ranks) {
    const Layout layout(Ranks{buffers});
    CHECK(buffer_list_digest(layout) == buffer_list_digest(first));
    own.push_back({first, without_buffer_list(layout)});
  }
  CHECK(own.back().shardings.tensors().empty());
  CHECK(join_ranks(own) == Layout(ranks));

  own.back().shardings = Layout(Ranks{{all_of({"a", {7}})}});
  CHECK(message_of([&] { return join_ranks(own); }) == "the shardings of rank 2 do not fit its buffer list");
}

}  // namespace
}  // namespace reshard::test
