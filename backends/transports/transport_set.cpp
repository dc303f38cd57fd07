#include "backends/transports/transport_set.h"

#include <algorithm>

#include "backends/transports/cuda_ipc/factory.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

// Peers close a ring as soon as an update is over, so this is reached only after a failure.
constexpr Seconds kReleaseTimeout{2};

int host_slots(const TransportContext& context, int threads) {
  constexpr std::size_t kRingBudgetBytes = std::size_t{16} << 20;
  constexpr int kMinSlots = 2;
  constexpr int kSlotsPerThread = 8;
  const auto [outgoing, incoming] = context.slot_bytes();
  const std::size_t largest = std::max({outgoing, incoming, kHeaderBytes});
  return std::clamp(std::min(static_cast<int>(kRingBudgetBytes / largest), kSlotsPerThread * threads), kMinSlots,
                    kMaxSlots);
}

/// Collective. The peers that this process has refused, and those that have refused it.
Refusals swap_refusals(Collective& collective, std::string_view doing, const OpenedTransport& opened) {
  Refusals own = opened.refusals;
  const std::vector<std::string> texts =
      collective.all_gather(doing, dump_json(opened.are_refusals_mutual ? Refusals() : own));
  const int self = collective.control().process();
  for (int process = 0; process < std::ssize(texts); ++process) {
    const Refusals theirs = reading_json([&] { return parse_json(texts[process]).get<Refusals>(); });
    if (theirs.contains(self)) own.emplace(process, theirs.at(self));
  }
  return own;
}

}  // namespace

TransportSet::TransportSet(Collective& collective, const Options& options, const Needs& needs,
                           const std::function<TransportList(TransportContext&, cuda::Ring*)>& list)
    : collective_(collective), most_gpu_bytes_(options.device_bytes) {
  ControlPlane& control = collective.control();
  channels_ = {.epoch = needs.epoch, .control = &control, .transport_to = std::vector<Transport*>(control.processes())};
  const auto passes_of = [&](int process) {
    std::vector<Pass> passes;
    for (Schedule& one : needs.schedules_of(process)) std::ranges::move(one.passes, std::back_inserter(passes));
    return passes;
  };
  const auto all_gather = std::bind_front(&Collective::all_gather, &collective);
  TransportContext context{options, control, channels_, needs.hosts, needs.gpus, {}, passes_of, all_gather, host_ring_};
  TransportList factories;

  collective.run_all("opening the transports", [&] {
    std::set<int> peers;
    for (const Schedule* schedule : needs.schedules) {
      for (const Pass& pass : schedule->passes) {
        context.passes.push_back(&pass);
        peers.merge(peers_of(pass));
        if (pass.is_exchange || pass.local.empty() || schedule->sources.ranks().empty()) continue;
        names_.insert("direct copies");
      }
    }
    channels_.slots = host_slots(context, needs.threads);
    if (options.device) gpu_ring_ = cuda::make_ring(context);
    factories = list(context, gpu_ring_.get());
    if (!std::ranges::all_of(needs.gpus, &std::string::empty)) {
      allocate_gpu_rings();
      renews_gpu_rings_ = !options.keep_device_memory;
    }
    for (const std::unique_ptr<TransportFactory>& factory : factories) open(*factory, peers);
    footprint_.host += std::ssize(context.get_host_ring().bytes);
    if (!gpu_ring_) channels_.ring = host_ring_.bytes;
  });
  after_update();
}

TransportSet::~TransportSet() = default;

void TransportSet::allocate_gpu_rings() {
  std::vector<std::string> handles =
      collective_.all_gather("sharing the GPUs' rings", gpu_ring_ ? gpu_ring_->allocate(most_gpu_bytes_) : "");
  if (!gpu_ring_) return;
  gpu_ring_->use_handles(std::move(handles));
  channels_.slots = gpu_ring_->slots();
  channels_.ring = gpu_ring_->outgoing_slots();
  footprint_.gpu = std::ssize(gpu_ring_->own().bytes);
}

void TransportSet::open(TransportFactory& factory, const std::set<int>& all_peers) {
  std::vector<int> peers;
  std::ranges::copy_if(all_peers, std::back_inserter(peers), [&](int peer) {
    const Transport* earlier = channels_.transport_to[peer];
    return factory.reaches(peer) && (earlier == nullptr || factory.wraps(*earlier));
  });
  const std::string name(factory.name());
  const OpenedTransport opened = factory.open(peers, collective_.all_gather("offering " + name, factory.offer(peers)));
  if (opened.transport) channels_.transports.push_back(opened.transport);
  footprint_.host += static_cast<std::int64_t>(opened.host_bytes);

  const Refusals refusals = swap_refusals(collective_, "opening " + name, opened);
  for (const int peer : peers) {
    if (refusals.contains(peer)) continue;
    if (std::exchange(channels_.transport_to[peer], opened.transport.get()) == nullptr) names_.insert(name);
  }
  if (refusals.empty()) return;
  const auto& [peer, reason] = *refusals.begin();
  warnings_.push_back(fmt::format("{} does not reach {}, so buckets go {}, which is slower: {}", name,
                                  collective_.control().name_of(peer),
                                  gpu_ring_ ? "through host memory" : "by another transport", reason));
}

void TransportSet::before_update() {
  if (renews_gpu_rings_) collective_.run_all("renewing the GPUs' rings", [&] { allocate_gpu_rings(); });
}

void TransportSet::after_update() noexcept {
  if (renews_gpu_rings_ && gpu_ring_) gpu_ring_->release(after(kReleaseTimeout));
}

}  // namespace reshard
