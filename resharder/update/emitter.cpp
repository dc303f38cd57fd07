#include "resharder/update/emitter.h"

#include <algorithm>
#include <cstring>

#include "interface/support/fail.h"

namespace reshard {
namespace {

// Each list has its own range of the device's events.
constexpr int kPackEvents = 0;
constexpr int kUnpackEvents = kMaxSlots;
constexpr int kLocalEvents = 2 * kMaxSlots;
constexpr std::size_t kMaxLocalTasks = Device::kEvents - kLocalEvents;

int local_event(std::size_t index) { return kLocalEvents + static_cast<int>(index % kMaxLocalTasks); }

}  // namespace

Emitter::Result Emitter::run(std::span<const Pass> passes, const UpdateContext& update) {
  update_ = update;
  failure_ = nullptr;
  result_ = {};
  try {
    for (const Pass& pass : passes) run_pass(pass);
  } catch (...) {
    // Batches, and the copies of a later transport, may be queued behind a transfer that will never end.
    for (const auto& transport : channels_.transports) transport->abandon();
    device_.drain();
    throw;
  }
  device_.drain();
  for (const auto& transport : channels_.transports) result_.traffic = result_.traffic - transport->finish();
  if (!healthy() && failure_) std::rethrow_exception(failure_);
  return result_;
}

void Emitter::run_pass(const Pass& pass) {
  pass_ = &pass;
  state_ = {};
  for (const auto& transport : channels_.transports) transport->begin(pass, update_);
  for (Backoff backoff; !is_done();) {
    channels_.control->watch();
    if (advance()) {
      backoff.reset();
    } else {
      const Clock::time_point now = Clock::now();
      if (now >= update_.deadline) fail_if_waiting_for_peer();
      backoff.pause();
      if (state_.running() == 0) result_.waited += Clock::now() - now;
    }
  }
}

bool Emitter::is_done() const {
  return state_.step == pass_->steps && state_.outgoing.freed == pass_->outgoing.size() &&
         std::ranges::all_of(channels_.transports, &Transport::is_done);
}

bool Emitter::advance() {
  const State before = state_;
  advance_outgoing();
  advance_incoming();
  bool advanced = false;
  for (const auto& transport : channels_.transports) {
    advanced |= transport->advance({state_.outgoing.finished, state_.incoming.claimed, state_.incoming.finished});
  }
  advance_local();
  advance_steps();
  return device_.help() || advanced || state_ != before;
}

void Emitter::advance_outgoing() {
  Progress& at = state_.outgoing;
  for (; at.finished < at.launched && device_.finished(kPackEvents + slot_of(at.finished)); ++at.finished) {
    const Bucket& bucket = pass_->outgoing[at.finished];
    const std::span<std::byte> bytes = outgoing_slot(at.finished).first(sizeof(BucketHeader) + bucket.bytes);
    const BucketHeader header{channels_.epoch, update_.version, bucket.id, bucket.bytes,
                              healthy() ? BucketHeader::Encoding::plain : BucketHeader::Encoding::withheld};
    for (const int reader : bucket.path.readers) {
      channels_.transport_to[reader]->write_header(slot_of(at.finished), bytes,
                                                   reinterpret_cast<const std::byte*>(&header));
    }
    for (const int reader : bucket.path.readers)
      channels_.transport_to[reader]->send(reader, slot_of(at.finished), bytes);
    result_.traffic.bytes_sent += bucket.bytes * std::ssize(bucket.path.readers);
    ++result_.traffic.buckets_sent;
  }
  while (at.freed < at.finished && !holder_of(at.freed)) ++at.freed;
  for (; at.launched < std::min(pass_->outgoing.size(), at.freed + channels_.slots); ++at.launched) {
    if (pass_->outgoing[at.launched].unpacked_first > state_.incoming.finished) break;
    launch(pass_->outgoing[at.launched].task, outgoing_slot(at.launched).data() + sizeof(BucketHeader),
           kPackEvents + slot_of(at.launched));
  }
}

void Emitter::advance_incoming() {
  Progress& at = state_.incoming;
  for (; at.finished < at.launched && device_.finished(kUnpackEvents + slot_of(at.finished)); ++at.finished) {
    const int sender = pass_->incoming[at.finished].path.sender;
    channels_.transport_to[sender]->release(sender, slot_of(at.finished));
  }
  for (; at.claimed < std::min(pass_->incoming.size(), at.finished + channels_.slots); ++at.claimed) {
    const Bucket& bucket = pass_->incoming[at.claimed];
    const int sender = bucket.path.sender;
    channels_.transport_to[sender]->expect(sender, slot_of(at.claimed), sizeof(BucketHeader) + bucket.bytes);
  }
  for (; at.launched < at.claimed; ++at.launched) {
    const Bucket& bucket = pass_->incoming[at.launched];
    const int sender = bucket.path.sender;
    const std::span<const std::byte> bytes = channels_.transport_to[sender]->arrived(sender, slot_of(at.launched));
    if (bytes.empty() || !may_write(bucket.task)) break;
    check_header(bucket, slot_of(at.launched), bytes);
    result_.traffic.bytes_received += bucket.bytes;
    // An unpack only reads its bucket.
    launch(bucket.task, const_cast<std::byte*>(bytes.data()) + sizeof(BucketHeader),
           kUnpackEvents + slot_of(at.launched));
  }
}

/// Local copies fill the time that buckets leave, since no other process waits for them.
void Emitter::advance_local() {
  Progress& at = state_.local;
  while (at.finished < at.launched && device_.finished(local_event(at.finished))) ++at.finished;
  const std::size_t window = std::min<std::size_t>(kMaxLocalTasks, device_.lanes() == 1 ? 1 : 32 * device_.lanes());
  for (; at.launched < pass_->local.size() && may_write(pass_->local[at.launched]) && state_.running() < window;
       ++at.launched) {
    launch(pass_->local[at.launched], nullptr, local_event(at.launched));
  }
}

/// Completes at most one step, so that more work is launched before the next delivery.
void Emitter::advance_steps() {
  const int step = state_.step;
  const std::size_t local = state_.local.finished;
  const std::size_t incoming = state_.incoming.finished;
  if (step == pass_->steps) return;
  if (local < pass_->local.size() && pass_->local[local].step == step) return;
  if (incoming < pass_->incoming.size() && pass_->incoming[incoming].task.step == step) return;
  // A group that is passed on is packed from memory that a later group will use.
  const std::size_t packed = state_.outgoing.finished;
  if (pass_->relays && packed < pass_->outgoing.size() && pass_->outgoing[packed].task.step <= step) return;
  try {
    if (step > 0 && healthy()) groups_->deliver(step);
  } catch (...) {
    failure_ = std::current_exception();
  }
  ++state_.step;
}

void Emitter::launch(const Task& task, std::byte* bucket, int event) {
  // A group is about to be read by its sink; an engine's weights are not.
  device_.launch({healthy() ? std::span(task.copies) : std::span<const Copy>(), update_.buffers, bucket, task.step == 0,
                  update_.partials},
                 event);
}

void Emitter::check_header(const Bucket& bucket, int slot, std::span<const std::byte> arrived) {
  BucketHeader header;
  if (arrived.size() == sizeof(header) + bucket.bytes) {
    std::memcpy(&header, channels_.transport_to[bucket.path.sender]->header_of(slot, arrived), sizeof(header));
  }
  if (header.epoch != channels_.epoch || header.version != update_.version || header.id != bucket.id ||
      header.bytes != bucket.bytes) {
    fail<PeerError>(
        "{} sent a bucket out of turn: wanted {:x} of version {} and connection {:x}, with {} bytes; "
        "got {:x} of version {} and connection {:x}, with {}",
        channels_.control->name_of(bucket.path.sender), bucket.id, update_.version, channels_.epoch,
        sizeof(header) + bucket.bytes, header.id, header.version, header.epoch, arrived.size());
  }
  if (header.encoding == BucketHeader::Encoding::plain) return;
  if (header.encoding != BucketHeader::Encoding::withheld) {
    fail<PeerError>("{} sent a bucket in encoding {}, which this connection does not use",
                    channels_.control->name_of(bucket.path.sender), static_cast<std::uint64_t>(header.encoding));
  }
  // The sender reports its own failure when the update is verified.
  result_.is_complete = false;
}

bool Emitter::healthy() {
  if (std::exception_ptr failure = device_.take_failure(); failure && !failure_) failure_ = std::move(failure);
  return !failure_ && result_.is_complete;
}

bool Emitter::may_write(const Task& task) const {
  return task.step == 0 || task.step < std::max(state_.step, 1) + groups_->groups_at_once();
}

std::span<std::byte> Emitter::outgoing_slot(std::size_t index) const {
  const std::size_t size = channels_.ring.size() / channels_.slots;
  return channels_.ring.subspan(slot_of(index) * size, size);
}

std::optional<int> Emitter::holder_of(std::size_t index) const {
  for (const int reader : pass_->outgoing[index].path.readers) {
    if (!channels_.transport_to[reader]->released(reader, slot_of(index))) return reader;
  }
  return std::nullopt;
}

/// Work on its own device is bound to end, so a lone process may take as long as it needs.
void Emitter::fail_if_waiting_for_peer() const {
  for (const auto& transport : channels_.transports) transport->fail_if_waiting_for_peer();
  const Progress& in = state_.incoming;
  if (in.launched < in.claimed && may_write(pass_->incoming[in.launched].task)) {
    fail<PeerError>("timed out waiting for {} to send bucket {} of {}",
                    channels_.control->name_of(pass_->incoming[in.launched].path.sender), in.launched + 1,
                    pass_->incoming.size());
  }
  const Progress& out = state_.outgoing;
  if (const std::optional<int> reader = out.freed < out.finished ? holder_of(out.freed) : std::nullopt) {
    fail<PeerError>("timed out waiting for {} to read bucket {} of {}", channels_.control->name_of(*reader),
                    out.freed + 1, pass_->outgoing.size());
  }
}

}  // namespace reshard
