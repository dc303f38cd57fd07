#include "resharder/delta_transport.h"

#include <algorithm>
#include <cstring>

#include "interface/fail.h"
#include "resharder/delta_code.h"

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

DeltaTransport::DeltaTransport(const Schedule& schedule, std::vector<Transport*> carriers, const ControlPlane& control)
    : carriers_(std::move(carriers)), control_(control) {
  std::vector<std::pair<Memory*, std::size_t>> needs{{&code_, 0}};
  for (const Bucket& bucket : schedule.outgoing) {
    needs.front().second = std::max<std::size_t>(needs.front().second, bucket.bytes);
    needs.emplace_back(&sent_[bucket.id], bucket.bytes);
  }
  for (const Bucket& bucket : schedule.incoming) {
    needs.emplace_back(&received_[bucket.id], kHeaderBytes + bucket.bytes);
  }

  std::size_t total = 0;
  for (const auto& [snapshot, bytes] : needs) total += bytes;
  memory_ = Mapping::anonymous(total);
  Memory left = memory_.bytes();
  for (const auto& [snapshot, bytes] : needs) {
    *snapshot = left.first(bytes);
    left = left.subspan(bytes);
  }
}

void DeltaTransport::begin(bool follows_commit) {
  has_base_ = follows_commit;
  spared_sending_ = spared_receiving_ = 0;
}

void DeltaTransport::send(int peer, int slot, ConstMemory bucket) {
  BucketHeader header = header_in(bucket);
  if (header.encoding == Encoding::plain) {
    // This is its first reader. The slot is this process's own, and nobody reads it yet.
    const Memory own(const_cast<std::byte*>(bucket.data()), bucket.size());
    encode(header, own.subspan(kHeaderBytes));
    std::memcpy(own.data(), &header, sizeof(header));
  }
  const ConstMemory sent = is_coded(header) ? bucket.first(kHeaderBytes + header.coded_bytes) : bucket;
  spared_sending_ += std::ssize(bucket) - std::ssize(sent);
  carriers_[peer]->send(peer, slot, sent);
}

void DeltaTransport::encode(BucketHeader& header, Memory payload) {
  const Memory snapshot = sent_.at(header.id);
  std::optional<std::size_t> length;
  if (has_base_) {
    length = encode_changes(payload, snapshot, code_);
  } else {
    std::ranges::copy(payload, snapshot.begin());
  }
  if (length) std::ranges::copy(code_.first(*length), payload.begin());
  header.encoding = length ? Encoding::changes : Encoding::base;
  header.coded_bytes = length.value_or(payload.size());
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

  const auto snapshot = received_.find(header.id);
  if (snapshot == received_.end() || header.coded_bytes > bucket.size() - kHeaderBytes) {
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
  spared_receiving_ += std::ssize(payload) - std::ssize(code);
  header.encoding = Encoding::plain;
  std::memcpy(snapshot->second.data(), &header, sizeof(header));
  return snapshot->second;
}

}  // namespace reshard
