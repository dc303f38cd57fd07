#include "backends/transports/nccl/nccl_transport.h"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

namespace reshard::cuda {
namespace {

constexpr std::size_t kLegKinds = 3;

}  // namespace

NcclTransport::NcclTransport(std::unique_ptr<Communicator> communicator, const Ring& ring, const Channels& channels,
                             Plan plan)
    : gpu_(ring.gpu()),
      ring_(ring),
      channels_(channels),
      plan_(std::move(plan)),
      headers_(gpu_.allocate_pinned(kLegKinds * ring.slots() * kHeaderBytes)),
      events_(kLegKinds * ring.slots()),  // Each group under way has a slot to itself.
      communicator_(std::move(communicator)) {
  for (Event& event : events_) event = gpu_.make_event();
  for (const auto& [pass, groups] : plan_.groups) {
    for (const NcclGroup& group : groups) transfers_.reserve(group.legs.size());
  }
}

int NcclTransport::slot_of(const Leg& leg) const {
  return slot_of(leg.index + (leg.kind == Leg::Kind::for_proxied ? handed_on_before_ : 0));
}

Memory NcclTransport::pinned_header(Leg::Kind kind, int slot) const {
  return headers_.bytes.subspan((slot * kLegKinds + static_cast<std::size_t>(kind)) * kHeaderBytes, kHeaderBytes);
}

Memory NcclTransport::bucket_of(const Leg& leg) const {
  const std::array stretches{ring_.outgoing(), plan_.incoming, plan_.for_proxied};
  return ring_.slot(stretches[static_cast<std::size_t>(leg.kind)], slot_of(leg)).first(leg.bytes);
}

void NcclTransport::write_header(int slot, Memory /*bucket*/, const std::byte* header) {
  std::memcpy(pinned_header(Leg::Kind::send, slot).data(), header, kHeaderBytes);
}

const std::byte* NcclTransport::header_of(int slot, ConstMemory /*bucket*/) {
  return pinned_header(Leg::Kind::receive, slot).data();
}

void NcclTransport::begin(const Pass& pass, const UpdateContext& update) {
  groups_ = plan_.groups.at(&pass);
  at_.started = at_.queued = at_.ended = 0;
  handed_on_before_ = at_.handed_on;
  // A sink may wait for the whole GPU, and so for a group whose other end has died. Then nobody calls advance().
  deadline_ = update.deadline;
  if (!is_done()) communicator_->expire_at(deadline_);
}

bool NcclTransport::advance(const BucketProgress& progress) {
  const Progress before = at_;
  while (at_.returned < at_.handed_on && plan_.to_proxied->released(plan_.proxied, slot_of(at_.returned)))
    ++at_.returned;
  try {
    on_link("NCCL", [&] { advance_groups(progress); });
  } catch (const PeerError&) {
    if (Clock::now() >= deadline_) fail_if_waiting_for_peer();
    throw;
  }
  if (is_done() && at_.ended > before.ended) communicator_->expire_at(Deadline::max());
  return at_ != before;
}

void NcclTransport::advance_groups(const BucketProgress& progress) {
  const auto event_of = [&](std::size_t group) -> const Event& { return events_[group % events_.size()]; };
  // A failure also ends the transfers, so the events say nothing until the communicator has been found well.
  std::size_t reached = at_.ended;
  while (reached < at_.queued && gpu_.reached(event_of(reached))) ++reached;
  const bool is_ready = communicator_->is_ready();
  for (; at_.ended < reached; ++at_.ended) end(groups_[at_.ended]);
  if (!is_ready) return;
  if (at_.queued < at_.started) queue_ending(groups_[at_.queued], event_of(at_.queued));
  at_.queued = at_.started;
  if (at_.started < groups_.size() && may_start(groups_[at_.started], progress)) {
    start(groups_[at_.started++]);
  }
}

bool NcclTransport::may_start(const NcclGroup& group, const BucketProgress& progress) const {
  const auto has_room = [&](const Leg& leg) {
    return leg.kind != Leg::Kind::for_proxied || handed_on_before_ + leg.index < at_.returned + ring_.slots();
  };
  // A sink may wait for the whole GPU, and so for the group, whose other end may be waiting for what is held back.
  if (std::ranges::any_of(channels_.transports, &Transport::is_holding_back)) return false;
  return progress.sent >= group.needs.sent && progress.expected >= group.needs.expected &&
         progress.unpacked >= group.needs.unpacked && std::ranges::all_of(group.legs, has_room);
}

void NcclTransport::start(const NcclGroup& group) {
  transfers_.clear();
  for (const Leg& leg : group.legs) transfers_.push_back({leg.way(), leg.rank, bucket_of(leg)});
  // All a group's sends are of one bucket.
  if (const auto sent = std::ranges::find(group.legs, Leg::Kind::send, &Leg::kind); sent != group.legs.end()) {
    gpu_.copy(bucket_of(*sent).data(), pinned_header(sent->kind, slot_of(*sent)), communicator_->stream());
  }
  communicator_->start(transfers_);
}

void NcclTransport::queue_ending(const NcclGroup& group, const Event& event) {
  for (const Leg& leg : group.legs) {
    if (leg.kind == Leg::Kind::send) continue;
    gpu_.copy(pinned_header(leg.kind, slot_of(leg)).data(), bucket_of(leg).first(kHeaderBytes),
              communicator_->stream());
  }
  gpu_.record(event, communicator_->stream());
}

void NcclTransport::end(const NcclGroup& group) {
  for (const Leg& leg : group.legs) {
    const int slot = slot_of(leg);
    if (leg.kind == Leg::Kind::send) {
      is_sent_[slot] = true;
    } else if (leg.kind == Leg::Kind::receive) {
      landed_[slot] = bucket_of(leg);
    } else {
      plan_.to_proxied->write_header(slot, bucket_of(leg), pinned_header(leg.kind, slot).data());
      plan_.to_proxied->send(plan_.proxied, slot, bucket_of(leg));
      ++at_.handed_on;
    }
  }
}

void NcclTransport::fail_if_waiting_for_peer() const {
  if (at_.ended < at_.started) {
    std::vector<std::string> peers;
    for (const Leg& leg : groups_[at_.ended].legs) peers.push_back(channels_.control->name_of(plan_.members[leg.rank]));
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    fail<PeerError>("timed out waiting for {} in NCCL transfer {} of {}", fmt::join(peers, " or "), at_.ended + 1,
                    groups_.size());
  }
  if (at_.returned < at_.handed_on) {
    fail<PeerError>("timed out waiting for {} to read a bucket that was received for it",
                    channels_.control->name_of(plan_.proxied));
  }
}

void NcclTransport::abandon() noexcept {
  try {
    communicator_->abort(std::make_shared<std::array<Allocation, 2>>(std::array{ring_.own(), headers_}));
  } catch (const std::bad_alloc&) {
    communicator_->abort(ring_.own().owner);
  }
}

}  // namespace reshard::cuda
