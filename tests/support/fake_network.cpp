#include "support/fake_network.h"

#include <array>
#include <atomic>

#include "interface/transport.h"

namespace reshard::test {
namespace {

/// From one thread to another. It does not allocate for short messages.
template <class Item, std::size_t kSize>
struct Queue {
  std::array<Item, kSize> items;
  std::atomic<std::size_t> put = 0;
  std::atomic<std::size_t> taken = 0;

  Item& at(std::size_t number) { return items[number % kSize]; }
};

struct Link {
  Link() {
    for (std::string& message : messages.items) message.reserve(256);
  }

  Queue<std::string, 8> messages;
  Queue<std::span<const std::byte>, kMaxSlots> buckets;
  std::size_t expected = 0;
  std::array<std::size_t, kMaxSlots> in_outgoing_slot{};
  std::array<std::size_t, kMaxSlots> in_incoming_slot{};
};

struct World {
  explicit World(int count) : processes(count), links(std::size_t{1} * count * count), rings(count) {}

  Link& link(int from, int to) { return links[from * processes + to]; }

  int processes;
  std::vector<Link> links;
  std::vector<std::shared_ptr<const void>> rings;  // A late reader may outlive its sender's connection.
};

class FakeTransport final : public Transport {
 public:
  FakeTransport(World& world, int process, std::shared_ptr<const void> ring)
      : world_(world), process_(process), ring_(std::move(ring)) {}

  ~FakeTransport() override {
    for (int peer = 0; peer < world_.processes; ++peer) {
      const auto& buckets = world_.link(process_, peer).buckets;
      if (buckets.taken < buckets.put) world_.rings[process_] = ring_;
    }
  }

  void send(int peer, int slot, std::span<const std::byte> bucket) override {
    Link& link = world_.link(process_, peer);
    link.in_outgoing_slot.at(slot) = link.buckets.put;
    link.buckets.at(link.buckets.put) = bucket;
    ++link.buckets.put;
  }

  bool released(int peer, int slot) override {
    Link& link = world_.link(process_, peer);
    return link.buckets.taken > link.in_outgoing_slot.at(slot);
  }

  void expect(int peer, int slot, std::size_t /*bytes*/) override {
    Link& link = world_.link(peer, process_);
    link.in_incoming_slot.at(slot) = link.expected++;
  }

  std::span<const std::byte> arrived(int peer, int slot) override {
    Link& link = world_.link(peer, process_);
    const std::size_t number = link.in_incoming_slot.at(slot);
    return link.buckets.put > number ? link.buckets.at(number) : std::span<const std::byte>();
  }

  void release(int peer, int /*slot*/) override { ++world_.link(peer, process_).buckets.taken; }

 private:
  World& world_;
  int process_;
  std::shared_ptr<const void> ring_;
};

class FakeControlPlane final : public ControlPlane {
 public:
  FakeControlPlane(std::shared_ptr<World> world, int process, int host)
      : world_(std::move(world)), process_(process), host_(host) {}

  [[nodiscard]] int process() const override { return process_; }
  [[nodiscard]] int processes() const override { return world_->processes; }

  bool send(int peer, std::string_view message, Deadline deadline) override {
    auto& queue = world_->link(process_, peer).messages;
    if (!wait_until(deadline, [&] { return queue.put - queue.taken < queue.items.size(); })) return false;
    std::string& sent = queue.at(queue.put).assign(message);
    constexpr std::string_view kHost = R"("host":")";
    if (const std::size_t at = sent.find(kHost); host_ > 0 && at != std::string::npos) {
      sent[at + kHost.size()] = static_cast<char>('P' + host_);
    }
    ++queue.put;
    return true;
  }

  bool try_receive(int peer, std::string& message, Deadline /*deadline*/) override {
    auto& queue = world_->link(peer, process_).messages;
    if (queue.put == queue.taken) return false;
    message.assign(queue.at(queue.taken));
    ++queue.taken;
    return true;
  }

  std::unique_ptr<Transport> open_network(const NetworkNeeds& needs) override {
    return std::make_unique<FakeTransport>(*world_, process_, needs.ring);
  }

 private:
  std::shared_ptr<World> world_;
  int process_;
  int host_;
};

}  // namespace

std::vector<ProcessGroup> fake_groups(int processes, const std::vector<int>& hosts) {
  const auto world = std::make_shared<World>(processes);
  std::vector<ProcessGroup> groups;
  groups.reserve(processes);
  for (int process = 0; process < processes; ++process) {
    groups.push_back(
        group_over(std::make_shared<FakeControlPlane>(world, process, hosts.empty() ? 0 : hosts[process])));
  }
  return groups;
}

}  // namespace reshard::test
