#include "api/connect/gpu_plane.h"

#include <algorithm>
#include <set>

#include "api/connect/shared_memory.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

using Distance = GpuMap::Distance;

// Two processes on one GPU take turns at it, and each turn should find several buckets to work on.
constexpr std::size_t kMaxGpuSlots = 8;
// If one rank cannot join a communicator, the others are not told.
constexpr Clock::duration kLongestJoin = std::chrono::minutes(2);

/// What `action` throws as a SystemError, or nothing.
template <class Action>
std::string complaint_of(Action action) {
  try {
    action();
  } catch (const SystemError& error) {
    return error.what();
  }
  return {};
}

/// Has each process say what `speak` returns, and gives all that was said to `listen`.
template <class Speak, class Listen>
void confer(Collective& collective, std::string_view doing, Speak speak, Listen listen) {
  std::string own;
  collective.run_all(doing, [&] { own = Json(speak()).dump(-1, ' ', false, Json::error_handler_t::replace); });
  const std::vector<std::string> texts = collective.all_gather(doing, own);
  collective.run_all(doing, [&] {
    std::vector<Json> said;
    said.reserve(texts.size());
    for (const std::string& text : texts) said.push_back(parse_json(text));
    reading_json([&] { listen(said); });
  });
}

}  // namespace

GpuPlane::GpuPlane(Collective& collective, const Topology& topology, const Schedule& schedule,
                   const ScheduleOf& schedule_of, const Options& options, const cuda::Gpu* gpu)
    : collective_(collective),
      schedule_(schedule),
      gpu_(gpu),
      self_(collective.control().process()),
      peers_(peers_of(schedule)),
      map_(topology.placement.host, topology.gpus, choice_between_gpus(options)) {
  plan_.timeout = options.timeout;
  elect();
  collective.run_all("sizing the GPU's ring", [&] {
    if (gpu != nullptr) make_ring(schedule_of, options.device_bytes);
  });
  open_transports(try_links());
  collective.run_all("choosing the transports", [&] { explain_detours(options.transport); });
}

void GpuPlane::elect() {
  const auto is_far = [&](int peer) { return map_.distance(self_, peer) == Distance::far; };
  const auto speak = [&] {
    const bool sends = std::ranges::any_of(
        schedule_.outgoing, [&](const Bucket& bucket) { return std::ranges::any_of(bucket.path.readers, is_far); });
    const bool receives =
        std::ranges::any_of(schedule_.incoming, [&](const Bucket& bucket) { return is_far(bucket.path.sender); });
    std::string version;
    const std::string failure = sends || receives ? complaint_of([&] { version = cuda::nccl_version(); }) : "";
    return Json{sends, receives, version, failure};
  };
  confer(collective_, "looking for NCCL", speak, [&](const std::vector<Json>& said) {
    std::vector<GpuMap::Candidate> candidates;
    candidates.reserve(said.size());
    for (const Json& info : said) candidates.push_back({info.at(0), info.at(1), info.at(2), info.at(3)});
    map_.elect(candidates);
  });
}

void GpuPlane::make_ring(const ScheduleOf& schedule_of, std::int64_t most_bytes) {
  const bool is_member = map_.delegate(self_) == self_;
  if (const std::optional<int> proxied = map_.proxied_by(self_)) proxied_buckets_ = schedule_of(*proxied).incoming;
  const std::size_t outgoing = slot_bytes(schedule_.outgoing);
  const std::size_t incoming = is_member ? slot_bytes(schedule_.incoming) : 0;
  const std::size_t relayed = slot_bytes(proxied_buckets_);
  const std::size_t each = outgoing + incoming + relayed;
  const std::size_t affordable =
      most_bytes / cuda::Ring::kGranule * cuda::Ring::kGranule / std::max<std::size_t>(each, 1);
  if (affordable == 0) {
    fail("buckets may take {} bytes of GPU memory, but need at least {}; allow more, or make them smaller", most_bytes,
         round_up(each, cuda::Ring::kGranule));
  }
  const std::size_t useful =
      std::max({schedule_.outgoing.size(), schedule_.incoming.size(), proxied_buckets_.size(), std::size_t{1}});
  const std::size_t slots = std::min({affordable, useful, kMaxGpuSlots});
  plan_.slots = static_cast<int>(slots);
  plan_.outgoing = {0, outgoing};
  plan_.incoming = {slots * outgoing, incoming};
  plan_.relayed = {slots * (outgoing + incoming), relayed};

  std::vector<int> readers;
  for (int process = 0; process < collective_.control().processes(); ++process) {
    if (process != self_ && map_.distance(self_, process) == Distance::near) readers.push_back(process);
  }
  ring_.emplace(*gpu_, self_, slots * each, std::move(readers));
}

std::unique_ptr<cuda::Communicator> GpuPlane::try_links() {
  const auto offer = [&] {
    Json info{{"handle", ring_ ? ring_->allocate() : ""}};
    if (!map_.members().empty() && map_.members().front() == self_) {
      const std::string failure = complaint_of([&] { info["id"] = cuda::make_nccl_id(*gpu_).bytes; });
      info["failure"] = failure;
    }
    return info;
  };
  std::unique_ptr<cuda::Communicator> communicator;
  Json outcome{{"denied", Json::array()}, {"nccl", ""}};
  confer(collective_, "opening the GPUs' rings", offer, [&](const std::vector<Json>& infos) {
    for (const int exporter : exporters()) {
      const std::string failure = complaint_of([&] { ring_->open(exporter, infos[exporter].at("handle")); });
      if (!failure.empty()) outcome["denied"].push_back({exporter, failure});
    }
    if (map_.delegate(self_) != self_) return;
    const Json& first = infos[map_.members().front()];
    outcome["nccl"] = first.contains("id") ? complaint_of([&] { communicator = join({first.at("id")}); })
                                           : first.at("failure").get<std::string>();
  });

  const auto heed_nccl = [&](int process, const std::string& failure) {
    if (!failure.empty()) map_.exclude_all(fmt::format("{}: {}", collective_.control().name_of(process), failure));
  };
  const auto compare = [&](const std::vector<Json>& outcomes) {
    for (int process = 0; process < std::ssize(outcomes); ++process) {
      for (const Json& denial : outcomes[process].at("denied")) {
        const int exporter = denial.at(0);
        if (process == self_ || exporter == self_) denied_[process + exporter - self_] = denial.at(1);
        if (map_.delegate(process) == exporter) map_.exclude(process, denial.at(1));
      }
      heed_nccl(process, outcomes[process].at("nccl"));
    }
  };
  confer(
      collective_, "comparing the GPUs' links", [&] { return outcome; }, compare);
  if (!map_.members().empty()) {
    const auto trial = [&] { return communicator ? complaint_of([&] { try_transfers(*communicator); }) : ""; };
    confer(collective_, "trying NCCL", trial, [&](const std::vector<Json>& failures) {
      for (int process = 0; process < std::ssize(failures); ++process) heed_nccl(process, failures[process]);
    });
  }

  collective_.run_all("closing the links that failed", [&] {
    if (map_.members().empty()) communicator.reset();
    const std::vector<int> kept = exporters();
    for (int process = 0; ring_ && process < collective_.control().processes(); ++process) {
      if (!std::ranges::binary_search(kept, process)) ring_->close(process);
    }
  });
  return communicator;
}

std::unique_ptr<cuda::Communicator> GpuPlane::join(const cuda::nccl::Id& id) const {
  auto communicator =
      std::make_unique<cuda::Communicator>(*gpu_, id, static_cast<int>(map_.members().size()), map_.rank_of(self_));
  await("joining an NCCL communicator", [&] { return communicator->is_ready(); });
  // The trial that follows the next collective must not overlap the trainer's own, on whatever stream.
  gpu_->finish_all();
  return communicator;
}

/// NCCL connects two ranks, and allocates for them, only at their first transfer. That must not be in an update.
void GpuPlane::try_transfers(cuda::Communicator& communicator) const {
  using Way = cuda::Communicator::Transfer::Way;
  std::set<std::pair<Way, int>> links;
  for (const cuda::NcclGroup& group : map_.groups(self_, schedule_, proxied_buckets_)) {
    for (const cuda::NcclGroup::Leg& leg : group.legs) {
      links.emplace(leg.kind == cuda::NcclGroup::Leg::Kind::send ? Way::send : Way::receive, leg.rank);
    }
  }
  if (links.empty()) return;
  const Allocation room = gpu_->allocate(links.size() * kHeaderBytes);
  std::vector<cuda::Communicator::Transfer> transfers;
  transfers.reserve(links.size());
  for (const auto& [way, rank] : links) {
    transfers.push_back({way, rank, room.bytes.subspan(transfers.size() * kHeaderBytes, kHeaderBytes)});
  }
  try {
    const cuda::Event ended = gpu_->make_event();
    bool is_queued = false;
    communicator.start(transfers);
    await("trying a transfer by NCCL", [&] {
      const bool has_ended = is_queued && gpu_->reached(ended);
      if (communicator.is_ready() && !std::exchange(is_queued, true)) gpu_->record(ended, communicator.stream());
      return has_ended;
    });
  } catch (...) {
    communicator.abort(room.owner);
    throw;
  }
}

void GpuPlane::await(std::string_view doing, const std::function<bool()>& is_done) const {
  // Half the time is left for the collective, in which the processes that have given up are waiting already.
  const Clock::time_point now = Clock::now();
  const bool ended = wait_until(now + std::min((collective_.deadline() - now) / 2, kLongestJoin), [&] {
    collective_.control().watch();
    return is_done();
  });
  if (!ended) fail<SystemError>("timed out {}", doing);
}

void GpuPlane::open_transports(std::unique_ptr<cuda::Communicator> communicator) {
  const auto over_notifications = [&](std::span<const int> peers,
                                      std::optional<int> relay) -> std::unique_ptr<cuda::IpcTransport> {
    const auto notifications = share_memory(collective_, peers, plan_.slots * cuda::IpcTransport::kNotificationBytes);
    return notifications ? std::make_unique<cuda::IpcTransport>(*ring_, notifications, notifications->ring(), relay)
                         : nullptr;
  };
  std::vector<int> near;
  std::ranges::copy_if(peers_, std::back_inserter(near), [&](int peer) { return use_ipc(peer); });
  ipc_ = over_notifications(near, {});
  if (map_.members().empty()) return;

  const std::optional<int> proxied = map_.proxied_by(self_);
  const std::optional<int> housemate = proxied ? proxied : proxy();
  relay_ = over_notifications(housemate ? std::vector{*housemate} : std::vector<int>(), proxy());
  collective_.run_all("ordering the NCCL transfers", [&] {
    if (!communicator) return;
    const ControlPlane& control = collective_.control();
    cuda::NcclTransport::Plan plan = plan_;
    plan.groups = map_.groups(self_, schedule_, proxied_buckets_);
    for (const int member : map_.members()) plan.names.push_back(control.name_of(member));
    if (proxied)
      std::tie(plan.proxied, plan.proxied_name, plan.to_proxied) =
          std::tuple(*proxied, control.name_of(*proxied), relay_.get());
    nccl_ = std::make_unique<cuda::NcclTransport>(*gpu_, std::move(communicator), *ring_, std::move(plan));
  });
  proxied_buckets_ = {};
}

void GpuPlane::explain_detours(TransportChoice choice) {
  std::set<Distance> told;
  for (const int peer : peers_) {
    const Distance distance = map_.distance(self_, peer);
    if (distance == Distance::apart || transport_to(peer) != nullptr || !told.insert(distance).second) continue;
    const std::string name = collective_.control().name_of(peer);
    if (distance == Distance::far && choice == TransportChoice::nccl) {
      fail<SystemError>("NCCL was asked for, but does not reach {}: {}", name, map_.why_no_nccl(self_, peer));
    }
    warnings_.push_back(fmt::format("{} does not reach {}, so buckets go through host memory, which is slower: {}",
                                    distance == Distance::far ? "NCCL" : "CUDA IPC", name,
                                    distance == Distance::far ? map_.why_no_nccl(self_, peer) : denied_.at(peer)));
  }
}

bool GpuPlane::use_ipc(int peer) const {
  return map_.distance(self_, peer) == Distance::near && !denied_.contains(peer);
}

std::optional<int> GpuPlane::proxy() const {
  return map_.delegate(self_) == self_ ? std::nullopt : map_.delegate(self_);
}

std::vector<int> GpuPlane::exporters() const {
  std::set<int> found;
  for (const Bucket& bucket : schedule_.incoming) {
    if (use_ipc(bucket.path.sender)) found.insert(bucket.path.sender);
  }
  if (proxy()) found.insert(*proxy());
  return {found.begin(), found.end()};
}

Transport* GpuPlane::transport_to(int peer) const {
  if (use_ipc(peer)) return ipc_.get();
  if (!map_.use_nccl(self_, peer)) return nullptr;
  return proxy() ? static_cast<Transport*>(relay_.get()) : nccl_.get();
}

Memory GpuPlane::outgoing_slots() const { return ring_->own().bytes.first(plan_.slots * plan_.outgoing.slot_bytes); }

void GpuPlane::route_over_gpu(Channels& channels) {
  if (gpu_ == nullptr) return;
  if (std::ranges::any_of(peers_, [&](int peer) { return transport_to(peer) == nullptr; })) {
    host_bounce_ = std::make_unique<cuda::HostBounceTransport>(*gpu_, channels.transports, channels.ring, plan_.slots,
                                                               slot_bytes(schedule_.incoming));
    channels.progress_engines.push_back(host_bounce_.get());
    if (nccl_) nccl_->give_way_to(*host_bounce_);
  }
  // First, since it must be abandoned before anything waits for the GPU.
  if (nccl_) channels.progress_engines.insert(channels.progress_engines.begin(), nccl_.get());
  for (const int peer : peers_)
    channels.transports[peer] = transport_to(peer) != nullptr ? transport_to(peer) : host_bounce_.get();
  channels.ring = outgoing_slots();
}

void GpuPlane::release(Deadline deadline) noexcept {
  if (ring_) ring_->release(deadline);
}

void GpuPlane::renew(Channels& channels) {
  confer(
      collective_, "renewing the GPUs' rings", [&] { return ring_ ? ring_->allocate() : ""; },
      [&](const std::vector<Json>& ring_handles) {
        for (const int exporter : exporters()) ring_->open(exporter, ring_handles[exporter]);
      });
  if (ring_) channels.ring = outgoing_slots();
}

Footprint GpuPlane::footprint() const {
  return {static_cast<std::int64_t>(host_bounce_ ? host_bounce_->pinned_bytes() : 0),
          static_cast<std::int64_t>(ring_ ? ring_->bytes() : 0)};
}

}  // namespace reshard
