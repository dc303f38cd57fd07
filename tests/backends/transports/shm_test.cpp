// What shared memory takes from a peer, and what it lets a peer do.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backends/transports/shm/shm_transport.h"
#include "support/catch.h"
#include "support/job.h"

namespace reshard::test {
namespace {

constexpr std::size_t kSegmentBytes = 1 << 16;

Descriptor segment_of(std::size_t bytes, int seals) {
  Descriptor segment(::memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  REQUIRE(::ftruncate(segment.get(), static_cast<off_t>(bytes)) == 0);
  REQUIRE(::fcntl(segment.get(), F_ADD_SEALS, seals) == 0);
  return segment;
}

/// Process 0's transport, and a process 1 that the test plays by hand.
struct PlayedPeer {
  std::string join_with(const Descriptor& segment) {
    REQUIRE(fd_channel.try_send(transport.address(), 1, segment));
    return outcome_of([&] {
      const std::array addresses{transport.address(), fd_channel.address()};
      transport.join(std::array{1}, addresses, after(std::chrono::minutes(1)));
      return "joined";
    });
  }

  shm::ShmTransport transport{0, 2, 4096};
  shm::FdChannel fd_channel;
};

TEST_CASE("a peer's memory is refused if reading it could raise a signal") {
  CHECK(PlayedPeer().join_with(segment_of(kSegmentBytes, F_SEAL_GROW)) ==
        "PeerError: process 1 shared memory that could shrink while it is read");
  CHECK(PlayedPeer().join_with(Descriptor(::open("/dev/null", O_RDONLY | O_CLOEXEC))) ==
        "PeerError: process 1 shared memory that could shrink while it is read");
  CHECK(PlayedPeer().join_with(segment_of(100, F_SEAL_SHRINK)) ==
        "PeerError: process 1 shared 100 bytes of memory, which is too little");
}

TEST_CASE("a bucket that a peer places outside its memory is refused") {
  const auto [offset, bytes] = GENERATE(table<std::uint64_t, std::uint64_t>(
      {{kSegmentBytes + 1, 1}, {kSegmentBytes - 1, 2}, {64, ~std::uint64_t{0}}, {~std::uint64_t{0}, 2}}));
  const Descriptor segment = segment_of(kSegmentBytes, F_SEAL_SHRINK);
  // The mailbox for process 0: the count of buckets sent, and from byte 256 on their places.
  std::array<std::uint64_t, 34> mailbox{1};
  mailbox[32] = offset;
  mailbox[33] = bytes;
  REQUIRE(::write(segment.get(), mailbox.data(), sizeof(mailbox)) == sizeof(mailbox));
  PlayedPeer peer;
  REQUIRE(peer.join_with(segment) == "joined");
  peer.transport.expect(1, 0, 64);
  CHECK(
      outcome_of([&] { return std::to_string(peer.transport.arrived(1, 0).size()); }) ==
      fmt::format("PeerError: process 1 sent {} bytes at {}, outside its 65536 bytes of shared memory", bytes, offset));
}

TEST_CASE("a peer can read a ring, but neither write to it nor shrink it, and it has no name") {
  PlayedPeer peer;
  REQUIRE(peer.join_with(segment_of(kSegmentBytes, F_SEAL_SHRINK)) == "joined");
  const Descriptor ring = peer.fd_channel.try_receive().value().descriptor;
  struct stat status {};
  REQUIRE(::fstat(ring.get(), &status) == 0);
  CHECK((status.st_mode & 0777) == 0600);
  CHECK(status.st_nlink == 0);
  CHECK_NOTHROW(Mapping::of(ring, 1, Mapping::Access::read, "the ring"));
  CHECK(::ftruncate(ring.get(), 0) != 0);
  if (::fcntl(segment_of(1, 0).get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE) != 0) {
    WARN("this kernel cannot seal memory against new writers, so that was not checked");
    return;
  }
  CHECK_THROWS_AS(Mapping::of(ring, 1, Mapping::Access::write, "the ring"), SystemError);
  CHECK(::write(ring.get(), "x", 1) < 0);
}

TEST_CASE("memory that another user sends is dropped") {
  if (::getuid() != 0) {
    WARN("only root can send as another user, so this was not checked");
    return;
  }
  const shm::FdChannel fd_channel;
  const shm::FdChannel other;
  const Descriptor segment = segment_of(kSegmentBytes, F_SEAL_SHRINK);
  const pid_t child = ::fork();
  if (child == 0) ::_exit(::setuid(65534) == 0 && shm::FdChannel().try_send(fd_channel.address(), 1, segment) ? 0 : 1);
  int status = -1;
  REQUIRE(::waitpid(child, &status, 0) == child);
  REQUIRE(status == 0);
  REQUIRE(other.try_send(fd_channel.address(), 2, segment));
  CHECK(!fd_channel.try_receive());
  CHECK(fd_channel.try_receive().value().sender == 2);
}

TEST_CASE("shared memory that cannot be had is an error") {
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit tight{kSegmentBytes, usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  const std::string outcome = outcome_of([] { return shm::ShmTransport(0, 2, kSegmentBytes).address(); });
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &usual) == 0);
  CHECK_THAT(outcome, mentions("SystemError: cannot allocate "));
}

}  // namespace
}  // namespace reshard::test
