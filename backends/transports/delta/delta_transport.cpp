#include "backends/transports/delta/delta_transport.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/transports/delta/delta_code.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

using Encoding = BucketHeader::Encoding;

BucketHeader header_in(ConstMemory bucket) {
  BucketHeader header;
  std::memcpy(&header, bucket.data(), sizeof(header));
  return header;
}

bool is_coded(const BucketHeader& header) {
  return header.encoding == Encoding::base || header.encoding == Encoding::changes;
}

}  // namespace

DeltaTransport::DeltaTransport(std::span<const Pass* const> passes, std::vector<Transport*> carriers,
                               const ControlPlane& control)
    : carriers_(std::move(carriers)), control_(control) {
  std::size_t largest = 0;
  std::vector<std::pair<Memory*, std::size_t>> needs;
  for (const Pass* pass : passes) {
    if (pass->is_exchange) continue;
    for (const Bucket& bucket : pass->outgoing) {
      largest = std::max<std::size_t>(largest, bucket.bytes);
      Outgoing& outgoing = outgoing_.emplace(bucket.id, Outgoing{{}, RunningDigest(bucket.contents)}).first->second;
      needs.emplace_back(&outgoing.snapshot, bucket.bytes);
    }
    for (const Bucket& bucket : pass->incoming) needs.emplace_back(&incoming_[bucket.id], kHeaderBytes + bucket.bytes);
  }
  needs.emplace_back(&code_, largest);
  needs.emplace_back(&units_, largest == 0 ? 0 : most_changes_in(largest) * sizeof(std::uint32_t));

  std::size_t total = 0;
  for (const auto& [snapshot, bytes] : needs) total += bytes;
  memory_ = Mapping::anonymous(total);
  Memory left = memory_.bytes();
  for (const auto& [snapshot, bytes] : needs) {
    *snapshot = left.first(bytes);
    left = left.subspan(bytes);
  }
}

void DeltaTransport::begin(const Pass& pass, const UpdateContext& update) {
  update_ = update;
  is_coding_ = !pass.is_exchange;
}

TrafficStats DeltaTransport::finish() {
  if (!is_coding_) return {};
  for (auto& [id, outgoing] : outgoing_) {
    if (std::exchange(outgoing.is_sent, false)) outgoing.digest.add_to(update_.partials);
  }
  return std::exchange(spared_, {});
}

std::size_t DeltaTransport::host_bytes() const {
  std::size_t bytes = memory_.bytes().size();
  for (const auto& [id, outgoing] : outgoing_) bytes += outgoing.digest.bytes();
  return bytes;
}

void DeltaTransport::send(int peer, int slot, ConstMemory bucket) {
  BucketHeader header = header_in(bucket);
  if (is_coding_ && header.encoding == Encoding::plain) {
    // This is its first reader. The slot is this process's own, and nobody reads it yet.
    const Memory own(const_cast<std::byte*>(bucket.data()), bucket.size());
    encode(header, own.subspan(kHeaderBytes));
    std::memcpy(own.data(), &header, sizeof(header));
  }
  const ConstMemory sent = is_coded(header) ? bucket.first(kHeaderBytes + header.coded_bytes) : bucket;
  spared_.bytes_sent += std::ssize(bucket) - std::ssize(sent);
  carriers_[peer]->send(peer, slot, sent);
}

void DeltaTransport::encode(BucketHeader& header, Memory payload) {
  auto& [snapshot, digest, is_sent] = outgoing_.at(header.id);
  is_sent = true;
  const std::span room(reinterpret_cast<std::uint32_t*>(units_.data()), most_changes_in(payload.size()));
  const std::optional<Units> changed =
      update_.follows_commit ? find_differences(payload, snapshot, room) : std::nullopt;
  if (!changed) {
    digest.take_anew(payload, update_.partials);
    std::ranges::copy(payload, snapshot.begin());
    header.encoding = Encoding::base;
    header.coded_bytes = payload.size();
    return;
  }
  digest.follow(payload, snapshot, *changed, update_.partials);
  for (const std::size_t unit : *changed) {
    std::memcpy(&snapshot[unit * kUnitBytes], &payload[unit * kUnitBytes], kUnitBytes);
  }
  const ConstMemory code = encode_changes(payload, *changed, code_);
  std::ranges::copy(code, payload.begin());
  header.encoding = Encoding::changes;
  header.coded_bytes = code.size();
}

void DeltaTransport::expect(int peer, int slot, std::size_t bytes) {
  decoded_[slot] = {};
  carriers_[peer]->expect(peer, slot, bytes);
}

ConstMemory DeltaTransport::arrived(int peer, int slot) {
  if (decoded_[slot].empty()) decoded_[slot] = decode(peer, carriers_[peer]->arrived(peer, slot));
  return decoded_[slot];
}

/// What is not coded is left for the emitter to judge, as is the header.
ConstMemory DeltaTransport::decode(int peer, ConstMemory bucket) {
  if (bucket.size() < kHeaderBytes) return bucket;
  BucketHeader header = header_in(bucket);
  if (!is_coded(header)) return bucket;

  const auto snapshot = incoming_.find(header.id);
  if (snapshot == incoming_.end() || header.coded_bytes > bucket.size() - kHeaderBytes) {
    fail<PeerError>("{} sent a bucket {:x} with {} bytes of code in {}, which no update has", control_.name_of(peer),
                    header.id, header.coded_bytes, bucket.size());
  }
  const ConstMemory code = bucket.subspan(kHeaderBytes, header.coded_bytes);
  const Memory payload = snapshot->second.subspan(kHeaderBytes);
  if (header.encoding == Encoding::base && code.size() == payload.size()) {
    std::ranges::copy(code, payload.begin());
  } else if (header.encoding == Encoding::base || !apply_changes(code, payload)) {
    fail<PeerError>("{} sent {} bytes of code that do not fit bucket {:x}, of {}", control_.name_of(peer), code.size(),
                    header.id, payload.size());
  }
  spared_.bytes_received += std::ssize(payload) - std::ssize(code);
  header.encoding = Encoding::plain;
  std::memcpy(snapshot->second.data(), &header, sizeof(header));
  return snapshot->second;
}

}  // namespace reshard
