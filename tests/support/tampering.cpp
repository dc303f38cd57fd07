#include "support/tampering.h"

#include "interface/transport.h"

namespace reshard::test {
namespace {

class TamperedTransport final : public Transport {
 public:
  TamperedTransport(std::unique_ptr<Transport> inner, Tampering& tampering)
      : inner_(std::move(inner)), tampering_(tampering) {}

  void send(int peer, int slot, std::span<const std::byte> bucket) override {
    Bytes& copy = tampering_.buckets.emplace_back(bucket.begin(), bucket.end());
    if (tampering_.on_bucket(copy)) inner_->send(peer, slot, copy);
  }
  bool released(int peer, int slot) override { return inner_->released(peer, slot); }
  void expect(int peer, int slot, std::size_t bytes) override { inner_->expect(peer, slot, bytes); }
  std::span<const std::byte> arrived(int peer, int slot) override { return inner_->arrived(peer, slot); }
  void release(int peer, int slot) override { inner_->release(peer, slot); }

 private:
  std::unique_ptr<Transport> inner_;
  Tampering& tampering_;
};

class TamperedPlane final : public ControlPlane {
 public:
  TamperedPlane(const ProcessGroup& group, Tampering& tampering)
      : group_(group), inner_(control_of(group)), tampering_(tampering) {}

  [[nodiscard]] int process() const override { return inner_.process(); }
  [[nodiscard]] int processes() const override { return inner_.processes(); }

  bool send(int peer, std::string_view message, Deadline deadline) override {
    std::string copy(message);
    return !tampering_.on_message(copy) || inner_.send(peer, copy, deadline);
  }
  bool try_receive(int peer, std::string& message, Deadline deadline) override {
    return inner_.try_receive(peer, message, deadline);
  }
  std::unique_ptr<Transport> open_network(const NetworkNeeds& needs) override {
    return std::make_unique<TamperedTransport>(inner_.open_network(needs), tampering_);
  }

 private:
  ProcessGroup group_;
  ControlPlane& inner_;
  Tampering& tampering_;
};

}  // namespace

ProcessGroup tampered_with(const ProcessGroup& group, Tampering& tampering) {
  return group_over(std::make_shared<TamperedPlane>(group, tampering));
}

}  // namespace reshard::test
