#include "backends/transports/shm/shm_transport.h"

#include <algorithm>
#include <atomic>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "interface/support/fail.h"

namespace reshard::shm {

/// What a segment's owner tells one peer. Fresh pages of zeros are a valid empty mailbox.
struct ShmTransport::Mailbox {
  struct Extent {
    std::uint64_t offset;  // In the owner's segment.
    std::uint64_t bytes;
  };

  alignas(128) std::atomic<std::uint64_t> sent;      // Buckets for the peer.
  alignas(128) std::atomic<std::uint64_t> released;  // Buckets from the peer.
  alignas(128) std::array<Extent, kMaxSlots> extents;

  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
};

ShmTransport::ShmTransport(int process, int processes, std::size_t ring_bytes)
    : process_(process),
      peers_(processes),
      descriptor_(::memfd_create("reshard-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING)),
      fd_channel_(std::in_place) {
  // Memory that is only promised, or that can shrink, turns into SIGBUS when it is touched.
  const std::size_t bytes = mailboxes_bytes() + ring_bytes;
  // Beyond this limit the system would send SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    fail<SystemError>("cannot allocate {} bytes of shared memory: the limit on a file's size is {}", bytes,
                      limit.rlim_cur);
  }
  if (!descriptor_ || ::fchmod(descriptor_.get(), S_IRUSR | S_IWUSR) != 0 ||
      ::fallocate(descriptor_.get(), 0, 0, static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(descriptor_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    fail_with_errno("cannot allocate {} bytes of shared memory", bytes);
  }
  segment_ = Mapping::of(descriptor_, bytes, Mapping::Access::write, "shared memory");
  // From now on this mapping is the only way to write. Linux before 5.1 has no such seal.
  if (::fcntl(descriptor_.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE) != 0 && errno != EINVAL) {
    fail_with_errno("cannot seal shared memory");
  }
}

std::size_t ShmTransport::mailboxes_bytes() const { return peers_.size() * sizeof(Mailbox); }

ShmTransport::Mailbox& ShmTransport::mailbox(const Mapping& segment, int peer) {
  return reinterpret_cast<Mailbox*>(segment.bytes().data())[peer];
}

std::span<std::byte> ShmTransport::ring() const { return segment_.bytes().subspan(mailboxes_bytes()); }

std::string ShmTransport::address() const { return fd_channel_.value().address(); }

void ShmTransport::join(std::span<const int> peers, std::span<const std::string> addresses, Deadline deadline) {
  const FdChannel& fd_channel = fd_channel_.value();
  auto untold = peers.begin();
  auto unheard = peers.begin();
  const bool joined = wait_until(deadline, [&] {
    while (untold != peers.end() && fd_channel.try_send(addresses[*untold], process_, descriptor_)) ++untold;
    while (const std::optional<FdChannel::Message> message = fd_channel.try_receive()) {
      if (std::ranges::find(peers, message->sender) != peers.end()) accept(*message);
    }
    while (unheard != peers.end() && !peers_[*unheard].segment.bytes().empty()) ++unheard;
    return untold == peers.end() && unheard == peers.end();
  });
  if (!joined) fail<PeerError>("timed out sharing memory with process {}", untold != peers.end() ? *untold : *unheard);
  fd_channel_.reset();
  descriptor_ = Descriptor();
}

void ShmTransport::accept(const FdChannel::Message& message) {
  const int seals = ::fcntl(message.descriptor.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    fail<PeerError>("process {} shared memory that could shrink while it is read", message.sender);
  }
  struct stat status {};
  if (::fstat(message.descriptor.get(), &status) != 0 || status.st_size < static_cast<off_t>(mailboxes_bytes())) {
    fail<PeerError>("process {} shared {} bytes of memory, which is too little", message.sender, status.st_size);
  }
  peers_[message.sender].segment =
      Mapping::of(message.descriptor, status.st_size, Mapping::Access::read, "shared memory");
}

void ShmTransport::send(int peer, int slot, std::span<const std::byte> bucket) {
  Mailbox& box = mailbox(segment_, peer);
  const std::uint64_t number = box.sent.load(std::memory_order_relaxed);
  peers_[peer].number_in_outgoing_slot[slot] = number;
  box.extents[number % kMaxSlots] = {static_cast<std::uint64_t>(bucket.data() - segment_.bytes().data()),
                                     bucket.size()};
  box.sent.store(number + 1, std::memory_order_release);
}

bool ShmTransport::released(int peer, int slot) {
  const Peer& reader = peers_[peer];
  return mailbox(reader.segment, process_).released.load(std::memory_order_acquire) >
         reader.number_in_outgoing_slot[slot];
}

void ShmTransport::expect(int peer, int slot, std::size_t /*bytes*/) {
  number_in_incoming_slot_[slot] = peers_[peer].expected++;
}

std::span<const std::byte> ShmTransport::arrived(int peer, int slot) {
  const Mapping& segment = peers_[peer].segment;
  const Mailbox& box = mailbox(segment, process_);
  const std::uint64_t number = number_in_incoming_slot_[slot];
  if (box.sent.load(std::memory_order_acquire) <= number) return {};
  const auto [offset, bytes] = box.extents[number % kMaxSlots];
  if (offset > segment.bytes().size() || bytes > segment.bytes().size() - offset) {
    fail<PeerError>("process {} sent {} bytes at {}, outside its {} bytes of shared memory", peer, bytes, offset,
                    segment.bytes().size());
  }
  return segment.bytes().subspan(offset, bytes);
}

void ShmTransport::release(int peer, int slot) {
  mailbox(segment_, peer).released.store(number_in_incoming_slot_[slot] + 1, std::memory_order_release);
}

}  // namespace reshard::shm
