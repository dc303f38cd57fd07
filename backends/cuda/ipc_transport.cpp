#include "backends/cuda/ipc_transport.h"

#include <cstring>

#include "interface/fail.h"

namespace reshard::cuda {

void IpcTransport::write_header(int slot, Memory bucket, const std::byte* header) {
  static_assert(sizeof(Note) <= kNoteBytes);
  Note note{{}, static_cast<std::uint64_t>(bucket.data() - ring_.own().bytes.data()), bucket.size()};
  std::memcpy(note.header.data(), header, kHeaderBytes);
  std::memcpy(&notes_ring_[slot * kNoteBytes], &note, sizeof(note));
}

void IpcTransport::send(int peer, int slot, ConstMemory /*bucket*/) {
  notes_->send(peer, slot, notes_ring_.subspan(slot * kNoteBytes, sizeof(Note)));
}

void IpcTransport::expect(int peer, int slot, std::size_t /*bytes*/) {
  notes_->expect(relay_.value_or(peer), slot, sizeof(Note));
}

ConstMemory IpcTransport::arrived(int peer, int slot) {
  const int sender = relay_.value_or(peer);
  const ConstMemory written = notes_->arrived(sender, slot);
  if (written.empty()) return {};
  if (written.size() != sizeof(Note)) fail<PeerError>("process {} sent a note of {} bytes", sender, written.size());
  Note& note = arrived_[slot];
  std::memcpy(&note, written.data(), sizeof(note));
  const ConstMemory ring = ring_.of(sender);
  if (note.offset > ring.size() || note.bytes > ring.size() - note.offset || note.bytes < kHeaderBytes) {
    fail<PeerError>("process {} sent {} bytes at {}, outside its ring of {}", sender, note.bytes, note.offset,
                    ring.size());
  }
  return ring.subspan(note.offset, note.bytes);
}

const std::byte* IpcTransport::header_of(int slot, ConstMemory /*bucket*/) { return arrived_[slot].header.data(); }

}  // namespace reshard::cuda
