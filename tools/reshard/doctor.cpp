#include <algorithm>
#include <array>
#include <csignal>
#include <functional>

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <reshard/memory.h>

#include "backends/transports/cuda_ipc/ring.h"
#include "backends/transports/nccl/communicator.h"
#include "backends/transports/shm/shm_transport.h"
#include "bench/job.h"
#include "commands.h"
#include "interface/support/json.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

constexpr std::chrono::milliseconds kCheckTimeout = std::chrono::minutes(1);
constexpr std::size_t kProbeBytes = 1 << 16;

/// Returns what it has found to work, or throws the reason why not.
using Check = std::function<std::string()>;

struct Finding {
  bool works = false;
  std::string detail;
};

/// Runs a check in a child process. A driver may crash or hang, and CUDA IPC needs a second process anyway.
/// This process must not have started CUDA.
class Probe {
 public:
  /// `check` is given its end of a socket to this object.
  explicit Probe(const std::function<std::string(const Descriptor& socket)>& check) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
      fail_with_errno("cannot open a local socket");
    socket_ = Descriptor(ends[0]);
    const Descriptor theirs(ends[1]);
    child_ = ::fork();
    if (child_ < 0) fail_with_errno("cannot start a process");
    if (child_ > 0) return;
    // NCCL logs to standard output.
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
    try {
      send(theirs, {true, check(theirs)});
    } catch (const std::exception& error) {
      send(theirs, {false, error.what()});
    }
    std::_Exit(0);
  }

  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;

  ~Probe() {
    ::kill(child_, SIGKILL);
    ::waitpid(child_, nullptr, 0);
  }

  static void send(const Descriptor& socket, const Finding& finding) {
    const std::string message = (finding.works ? "+" : "-") + finding.detail;
    ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL);
  }

  /// The next thing that the child sends.
  [[nodiscard]] Finding receive() const {
    pollfd polled{socket_.get(), POLLIN, 0};
    if (::poll(&polled, 1, kCheckTimeout.count()) <= 0) return {false, "the check hung"};
    std::string message(kProbeBytes, '\0');
    const ssize_t length = ::recv(socket_.get(), message.data(), message.size(), 0);
    return length <= 0 ? Finding{false, "the check crashed"}
                       : Finding{message[0] == '+', message.substr(1, length - 1)};
  }

 private:
  Descriptor socket_;
  pid_t child_ = 0;
};

Finding find_out(const Check& check) {
  return Probe([&](const Descriptor& /*socket*/) { return check(); }).receive();
}

std::vector<std::byte> pattern() {
  std::vector<std::byte> bytes(kProbeBytes);
  for (std::size_t index = 0; index < bytes.size(); ++index) bytes[index] = static_cast<std::byte>(index % 251);
  return bytes;
}

void write_pattern(const cuda::Gpu& gpu, Memory memory) {
  gpu.copy(memory.data(), pattern(), nullptr);
  gpu.finish(nullptr);
}

void expect_pattern(const cuda::Gpu& gpu, ConstMemory memory) {
  std::vector<std::byte> read(kProbeBytes);
  gpu.copy(read.data(), memory.first(kProbeBytes), nullptr);
  gpu.finish(nullptr);
  if (read != pattern()) fail<SystemError>("other bytes arrived than were sent");
}

void update_once(ConstMemory from, Memory to, std::optional<int> device) {
  const Tensor tensor{"probe", {kProbeBytes}};
  const Layout layout({{Buffer::holding(tensor, whole(tensor.shape), DType::u8)}});
  MemorySource source(layout, 0, {from});
  MemorySink sink(layout, 0, {to});
  Connection(ProcessGroup::alone(), {&source}, {&sink}, {.device = device}).update(0);
}

std::string check_cpu() {
  std::vector<std::byte> copied(kProbeBytes);
  update_once(pattern(), copied, {});
  if (copied != pattern()) fail<SystemError>("other bytes arrived than were sent");
  return "ran an update";
}

std::string check_shared_memory() {
  const shm::ShmTransport transport(0, 2, kProbeBytes);
  return "made a segment, and a socket to pass it through";
}

std::string check_mpi() {
  if (!was_built_with_mpi()) fail("this reshard was built without MPI");
  return "built in, and started under mpirun; not tried";
}

std::string check_driver() {
  const int version = cuda::driver_version();
  return fmt::format("{} visible GPUs, and a driver for CUDA {}.{}", cuda::list_gpus().size(), version / 1000,
                     version % 1000 / 10);
}

std::string check_gpu(int ordinal) {
  const cuda::Gpu& gpu = cuda::open_gpu(ordinal);
  const Allocation first = gpu.allocate(kProbeBytes);
  const Allocation second = gpu.allocate(kProbeBytes);
  update_once(pattern(), first.bytes, ordinal);
  update_once(first.bytes, second.bytes, ordinal);
  expect_pattern(gpu, second.bytes);
  const cuda::GpuFacts& facts = gpu.facts();
  return fmt::format("ran updates on {}, capability {}.{}, {}, UUID {}", facts.name, facts.major, facts.minor,
                     format_bytes(static_cast<std::int64_t>(facts.bytes)), facts.uuid);
}

Finding find_out_ipc(int from, int to) {
  const Probe exporter([&](const Descriptor& socket) -> std::string {
    const cuda::Gpu& gpu = cuda::open_gpu(from);
    cuda::Ring ring(gpu, 0, {1}, kProbeBytes, 1);
    const std::string ring_handle = ring.allocate(cuda::Ring::kGranule);
    write_pattern(gpu, ring.own().bytes);
    Probe::send(socket, {true, ring_handle});
    std::this_thread::sleep_for(2 * kCheckTimeout);
    return {};
  });
  Finding offer = exporter.receive();
  if (!offer.works) return offer;
  return find_out([&] {
    const cuda::Gpu& gpu = cuda::open_gpu(to);
    cuda::Ring ring(gpu, 1, {}, 0, 0);
    ring.use_handles({offer.detail});
    ring.open(0);
    expect_pattern(gpu, ring.of(0));
    return "one process read another's memory";
  });
}

std::string check_nccl(int ordinal) {
  using Way = cuda::Communicator::Transfer::Way;
  const cuda::Gpu& gpu = cuda::open_gpu(ordinal);
  const Allocation sent = gpu.allocate(kProbeBytes);
  const Allocation received = gpu.allocate(kProbeBytes);
  write_pattern(gpu, sent.bytes);
  cuda::Communicator communicator(gpu, cuda::make_nccl_id(gpu), 1, 0);
  const auto wait = [&] {
    for (Backoff backoff; !communicator.is_ready();) backoff.pause();
  };
  wait();
  communicator.start(
      std::vector<cuda::Communicator::Transfer>{{Way::send, 0, sent.bytes}, {Way::receive, 0, received.bytes}});
  wait();
  gpu.finish(communicator.stream());
  expect_pattern(gpu, received.bytes);
  return "sent from a rank to itself; other hosts were not tried";
}

std::vector<std::pair<std::string, Finding>> examine() {
  std::vector<std::pair<std::string, Finding>> findings{{"cpu", find_out(check_cpu)},
                                                        {"shm", find_out(check_shared_memory)},
                                                        {"mpi", find_out(check_mpi)},
                                                        {"cuda", find_out(check_driver)}};
  const Finding count = find_out([] { return std::to_string(cuda::list_gpus().size()); });
  std::vector<int> working;
  for (int ordinal = 0; count.works && ordinal < std::stoi(count.detail); ++ordinal) {
    findings.emplace_back(fmt::format("cuda:{}", ordinal), find_out([&] { return check_gpu(ordinal); }));
    if (findings.back().second.works) working.push_back(ordinal);
  }
  const Finding no_gpu{false, "it needs a GPU that works"};
  findings.emplace_back("ipc", working.empty() ? no_gpu : find_out_ipc(working.front(), working.front()));
  for (std::size_t index = 1; index < working.size(); ++index) {
    findings.emplace_back(fmt::format("ipc:{}-{}", working.front(), working[index]),
                          find_out_ipc(working.front(), working[index]));
  }
  // Its version is of use without a GPU too, since all hosts must have the same.
  const Finding version = find_out(cuda::nccl_version);
  Finding nccl = version;
  if (version.works) {
    nccl = working.empty() ? no_gpu : find_out([&] { return check_nccl(working.front()); });
    nccl.detail = fmt::format("version {}; {}", version.detail, nccl.detail);
  }
  findings.emplace_back("nccl", nccl);
  return findings;
}

}  // namespace

void run_doctor(bool json) {
  Json report = Json::object();
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, finding] : examine()) {
    report[name] = {{"works", finding.works}, {"detail", finding.detail}};
    rows.push_back({name, finding.works ? "yes" : "no", finding.detail});
  }
  json ? print_json(report) : print_table(std::move(rows));
}

}  // namespace reshard::cli
