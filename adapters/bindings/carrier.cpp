#include "carrier.h"

#include <string>
#include <vector>

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "interface/fail.h"
#include "interface/posix.h"
#include "memory.h"

namespace reshard::python {
namespace {

using namespace nb::literals;

/// How the sending or receiving of one bucket went.
struct Ticket {
  std::string failure;
  std::atomic<bool> punched = false;
};

class CarriedTransport final : public Transport {
 public:
  CarriedTransport(nb::handle carrier, Interpreter& interpreter, const ControlPlane& control, const NetworkNeeds& needs)
      : carrier_(carrier),
        interpreter_(interpreter),
        control_(control),
        needs_(needs),
        landing_(std::make_shared<Mapping>(Mapping::anonymous(needs.slots * needs.incoming_bytes))),
        sends_(static_cast<std::size_t>(needs.slots) * control.processes()),
        receives_(needs.slots),
        expected_(needs.slots) {}

  void send(int peer, int slot, std::span<const std::byte> bucket) override {
    sending(peer, slot) = start("send", peer, bucket, needs_.ring);
  }

  bool released(int peer, int slot) override { return done(*sending(peer, slot), peer); }

  void expect(int peer, int slot, std::size_t bytes) override {
    expected_[slot] = landing_->bytes().subspan(slot * needs_.incoming_bytes, bytes);
    receives_[slot] = start("receive", peer, expected_[slot], landing_);
  }

  std::span<const std::byte> arrived(int peer, int slot) override {
    return done(*receives_[slot], peer) ? expected_[slot] : ConstMemory();
  }

  /// The sender was free of the bucket as soon as it had been copied here.
  void release(int /*peer*/, int /*slot*/) override {}

 private:
  std::shared_ptr<Ticket>& sending(int peer, int slot) {
    return sends_[static_cast<std::size_t>(peer) * needs_.slots + slot];
  }

  std::shared_ptr<Ticket> start(const char* method, int peer, ConstMemory bytes, std::shared_ptr<const void> owner) {
    auto ticket = std::make_shared<Ticket>();
    try {
      interpreter_.with_gil([&] { carrier_.attr(method)(peer, tensor_over(bytes, {}, std::move(owner)), ticket); });
    } catch (const Error& error) {
      fail_to_reach(peer, error.what());
    }
    return ticket;
  }

  [[nodiscard]] bool done(const Ticket& ticket, int peer) const {
    if (!ticket.punched) return false;
    if (!ticket.failure.empty()) fail_to_reach(peer, ticket.failure);
    return true;
  }

  [[noreturn]] void fail_to_reach(int peer, std::string_view cause) const {
    fail<PeerError>("the link to {} failed: {}", control_.name_of(peer), cause);
  }

  nb::handle carrier_;
  Interpreter& interpreter_;
  const ControlPlane& control_;
  NetworkNeeds needs_;
  std::shared_ptr<Mapping> landing_;
  std::vector<std::shared_ptr<Ticket>> sends_;
  std::vector<std::shared_ptr<Ticket>> receives_;
  std::vector<ConstMemory> expected_;
};

}  // namespace

std::unique_ptr<Transport> carried_by(nb::handle carrier, Interpreter& interpreter, const ControlPlane& control,
                                      const NetworkNeeds& needs) {
  return std::make_unique<CarriedTransport>(carrier, interpreter, control, needs);
}

void bind_tickets(nb::module_& module) {
  nb::class_<Ticket>(module, "Ticket")
      .def(
          "punch",
          [](Ticket& ticket, std::string failure) {
            ticket.failure = std::move(failure);
            ticket.punched = true;
          },
          "failure"_a = "");
}

}  // namespace reshard::python
