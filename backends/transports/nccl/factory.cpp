#include "backends/transports/nccl/factory.h"

#include <algorithm>

#include "backends/transports/cuda_ipc/factory.h"
#include "interface/support/json.h"

namespace reshard::cuda {
namespace {

// If one rank cannot join a communicator, the others are not told.
constexpr Seconds kLongestJoin = std::chrono::minutes(2);

/// Adds the peers of `process` in `pass` that are worth a link, for which NCCL allocates megabytes on the GPU.
void add_nccl_peers(const TransportContext& context, int process, const Pass& pass, std::set<int>& peers) {
  for (const int peer : peers_of(pass)) {
    if (!pass.is_exchange && link_between(context, process, peer) == GpuLink::nccl) peers.insert(peer);
  }
}

std::set<int> own_nccl_peers(const TransportContext& context) {
  std::set<int> peers;
  for (const Pass* pass : context.passes) add_nccl_peers(context, context.control.process(), *pass, peers);
  return peers;
}

}  // namespace

NcclFactory::NcclFactory(TransportContext& context, Ring* ring)
    : TransportFactory(context),
      ring_(ring),
      self_(context.control.process()),
      peers_(own_nccl_peers(context)),
      members_(elect()) {
  if (!is_member(self_)) return;
  plan_.incoming = ring->reserve(context.slot_bytes().incoming);
  const std::optional<int> proxied = partner();
  if (!proxied) return;
  plan_.proxied = *proxied;
  proxied_passes_ = context.passes_of(*proxied);
  std::size_t bytes = 0;
  std::size_t buckets = 0;
  for (const Pass& pass : proxied_passes_) {
    add_nccl_peers(context, *proxied, pass, proxied_peers_);
    for (const Bucket& bucket : pass.incoming) bytes = std::max(bytes, kHeaderBytes + bucket.bytes);
    buckets = std::max(buckets, pass.incoming.size());
  }
  plan_.for_proxied = ring->reserve(bytes, buckets);
}

NcclMembers NcclFactory::elect() const {
  NcclMembers::Candidate own;
  for (const Pass* pass : context_.passes) {
    for (const Bucket& bucket : pass->incoming) own.receives |= reaches(bucket.path.sender);
    for (const Bucket& bucket : pass->outgoing) {
      for (const int reader : bucket.path.readers) own.sends |= reaches(reader);
    }
  }
  if (!peers_.empty()) own.failure = system_error_of([&] { own.version = nccl_version(); });
  const std::string text = dump_json({own.sends, own.receives, own.version, own.failure});
  std::vector<NcclMembers::Candidate> candidates;
  for (const std::string& one : context_.all_gather("looking for NCCL", text)) {
    const Json fields = parse_json(one);
    reading_json([&] { candidates.push_back({fields.at(0), fields.at(1), fields.at(2), fields.at(3)}); });
  }
  return {candidates, context_.hosts, context_.gpus};
}

std::optional<int> NcclFactory::partner() const {
  return is_member(self_) ? members_.proxied_by(self_) : members_.delegate(self_);
}

std::string NcclFactory::offer(std::span<const int> /*peers*/) {
  if (!partner()) return {};
  to_partner_ = std::make_shared<IpcTransport>(*ring_, context_.control, is_member(self_) ? std::nullopt : partner());
  return to_partner_->notifications().address();
}

OpenedTransport NcclFactory::open(std::span<const int> peers, std::span<const std::string> offers) {
  if (const std::optional<int> other = partner()) {
    to_partner_->notifications().join({&*other, 1}, offers, after(context_.options.timeout));
  }
  std::string id;
  attempt("making an id for NCCL", [&] {
    if (self_ != members_.all().front()) return;
    const nccl::Id made = make_nccl_id(ring_->gpu());
    id.assign(made.bytes.begin(), made.bytes.end());
  });
  const std::vector<std::string> ids = context_.all_gather("sharing NCCL's id", id);
  attempt("joining NCCL", [&] { is_member(self_) ? join(ids[members_.all().front()]) : ring_->open(*partner()); });
  attempt("trying NCCL", [&] { try_transfers(); });

  OpenedTransport opened{.are_refusals_mutual = true};
  for (const int peer : peers) {
    if (members_.delegate(self_) && members_.delegate(peer)) continue;
    const std::string& why = opened.refusals[peer] = members_.why_excluded(members_.delegate(self_) ? peer : self_);
    if (context_.options.transport != TransportChoice::nccl) continue;
    fail<SystemError>("NCCL was asked for, but does not reach {}: {}", context_.control.name_of(peer), why);
  }
  if (is_member(self_)) {
    plan_.members = members_.all();
    plan_.to_proxied = to_partner_;
    opened.transport =
        std::make_shared<NcclTransport>(std::move(communicator_), *ring_, context_.channels, std::move(plan_));
  } else if (members_.delegate(self_)) {
    opened.transport = to_partner_;
  }
  communicator_.reset();
  return opened;
}

void NcclFactory::attempt(std::string_view doing, const std::function<void()>& action) {
  if (members_.all().empty()) return;
  const std::vector<std::string> errors =
      context_.all_gather(doing, members_.delegate(self_) ? system_error_of(action) : "");
  for (int process = 0; process < std::ssize(errors); ++process) {
    if (errors[process].empty() || !members_.delegate(process)) continue;
    if (is_member(process)) {
      members_.exclude_all(fmt::format("{}: {}", context_.control.name_of(process), errors[process]));
    } else {
      members_.exclude(process, errors[process]);
    }
  }
}

void NcclFactory::join(std::string_view id_bytes) {
  nccl::Id id;
  id_bytes.copy(reinterpret_cast<char*>(id.bytes.data()), id.bytes.size());
  communicator_ = std::make_unique<Communicator>(ring_->gpu(), id, std::ssize(members_.all()), members_.rank_of(self_));
  await("joining an NCCL communicator", [&] { return communicator_->is_ready(); });
  // The trial that follows the next collective must not overlap the trainer's collectives, on whatever stream.
  ring_->gpu().finish_all();
}

/// NCCL connects two ranks, and allocates for them, only at their first transfer. That must not be in an update.
void NcclFactory::try_transfers() {
  if (!is_member(self_)) return;
  using Way = Communicator::Transfer::Way;
  std::set<std::pair<Way, int>> links;
  for (std::size_t number = 0; number < context_.passes.size(); ++number) {
    for (const NcclGroup& group : plan_.groups[context_.passes[number]] = groups_of(number)) {
      for (const NcclGroup::Leg& leg : group.legs) links.emplace(leg.way(), leg.rank);
    }
  }
  if (links.empty()) return;
  const Gpu& gpu = ring_->gpu();
  const Allocation room = gpu.allocate(links.size() * kHeaderBytes);
  std::vector<Communicator::Transfer> transfers;
  transfers.reserve(links.size());
  for (const auto& [way, rank] : links) {
    transfers.push_back({way, rank, room.bytes.subspan(transfers.size() * kHeaderBytes, kHeaderBytes)});
  }
  try {
    const Event ended = gpu.make_event();
    bool is_queued = false;
    communicator_->start(transfers);
    await("trying a transfer by NCCL", [&] {
      const bool has_ended = is_queued && gpu.reached(ended);
      if (communicator_->is_ready() && !std::exchange(is_queued, true)) gpu.record(ended, communicator_->stream());
      return has_ended;
    });
  } catch (...) {
    communicator_->abort(room.owner);
    throw;
  }
}

void NcclFactory::await(std::string_view doing, const std::function<bool()>& is_done) const {
  // Half the time is left for the collective, in which the processes that have given up are waiting already.
  const bool ended = wait_until(after(std::min(context_.options.timeout / 2, kLongestJoin)), [&] {
    context_.control.watch();
    return is_done();
  });
  if (!ended) fail<SystemError>("timed out {}", doing);
}

std::vector<NcclGroup> NcclFactory::groups_of(std::size_t pass_number) const {
  using Kind = NcclGroup::Leg::Kind;
  const Pass& pass = *context_.passes[pass_number];
  const auto is_linked = [&](int peer) { return reaches(peer) && members_.delegate(peer); };
  const auto wave = [&](const Bucket& bucket) { return wave_of(bucket, context_.control.processes()); };
  std::map<Wave, NcclGroup> waves;
  const auto add = [&](const Bucket& bucket, Kind kind, int peer, std::size_t index) {
    waves[wave(bucket)].legs.push_back({kind, members_.rank_of(peer), index, kHeaderBytes + bucket.bytes});
  };
  for (std::size_t index = 0; index < pass.outgoing.size(); ++index) {
    for (const int reader : pass.outgoing[index].path.readers) {
      if (is_linked(reader)) add(pass.outgoing[index], Kind::send, reader, index);
    }
  }
  for (std::size_t index = 0; index < pass.incoming.size(); ++index) {
    const Bucket& bucket = pass.incoming[index];
    if (is_linked(bucket.path.sender)) add(bucket, Kind::receive, bucket.path.sender, index);
  }
  if (partner()) {
    std::size_t index = 0;
    for (const Bucket& bucket : proxied_passes_[pass_number].incoming) {
      const int sender = bucket.path.sender;
      if (proxied_peers_.contains(sender) && members_.delegate(sender)) add(bucket, Kind::for_proxied, sender, index++);
    }
  }

  std::vector<NcclGroup> ordered;
  BucketProgress needs;
  for (auto& [now, group] : waves) {
    while (needs.sent < pass.outgoing.size() && wave(pass.outgoing[needs.sent]) <= now) ++needs.sent;
    for (; needs.expected < pass.incoming.size() && wave(pass.incoming[needs.expected]) <= now; ++needs.expected) {
      if (!is_linked(pass.incoming[needs.expected].path.sender)) needs.unpacked = needs.expected + 1;
    }
    group.needs = needs;
    ordered.push_back(std::move(group));
  }
  return ordered;
}

}  // namespace reshard::cuda
