#include "tests/backends/devices/cuda/cluster.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "interface/transport.h"
#include "support/allocations.h"
#include "support/job.h"
#include "tests/backends/devices/cuda/simulator/controls.h"

namespace reshard::test {
namespace {

constexpr int kMaxNodes = 6;
constexpr Seconds kLongestRun{100};

std::function<void()> watcher;

/// Messages from one process to another, in memory that they share.
class Pipe {
 public:
  void put(std::string_view message) {
    const std::size_t length = message.size();
    if (written_ - read_ + sizeof(length) + length > bytes_.size()) fail<SystemError>("a test's pipe is full");
    for (const std::string_view part :
         {std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)), message}) {
      const std::size_t at = written_ % bytes_.size();
      const std::size_t first = part.copy(&bytes_[at], bytes_.size() - at);
      part.copy(bytes_.data(), part.size(), first);
      written_ += part.size();
    }
    ++put_;
  }

  bool take(std::string& message) {
    if (taken_ == put_) return false;
    const auto read = [&](char* into, std::size_t size) {
      const std::size_t at = read_ % bytes_.size();
      const std::size_t first = std::min(size, bytes_.size() - at);
      std::memcpy(into, &bytes_[at], first);
      std::memcpy(into + first, bytes_.data(), size - first);
      read_ += size;
    };
    std::size_t length = 0;
    read(reinterpret_cast<char*>(&length), sizeof(length));
    message.resize(length);
    read(message.data(), length);
    ++taken_;
    return true;
  }

  [[nodiscard]] std::size_t put_count() const { return put_; }
  [[nodiscard]] std::size_t taken_count() const { return taken_; }

 private:
  std::atomic<std::size_t> written_;
  std::atomic<std::size_t> read_;
  std::atomic<std::size_t> put_;
  std::atomic<std::size_t> taken_;
  std::array<char, 16 << 20> bytes_;
};

/// Pages of zeros are one of these.
struct SharedState {
  using Mesh = std::array<std::array<Pipe, kMaxNodes>, kMaxNodes>;

  Mesh control;
  Mesh data;
  std::array<Pipe, kMaxNodes> outcomes;
  std::array<std::atomic<int>, kMaxNodes> barriers_reached;
  std::atomic<bool> has_violation;  // The others need not wait for their deadlines then.
};

/// It reads a bucket the moment that it is sent, and so shows one that is not yet whole.
class PipedTransport final : public Transport {
 public:
  PipedTransport(SharedState::Mesh& pipes, int self) : pipes_(pipes), self_(self) {}

  void send(int peer, int slot, std::span<const std::byte> bucket) override {
    pipes_[self_][peer].put({reinterpret_cast<const char*>(bucket.data()), bucket.size()});
    sent_[peer][slot] = pipes_[self_][peer].put_count();
  }

  bool released(int peer, int slot) override { return pipes_[self_][peer].taken_count() >= sent_[peer][slot]; }
  void expect(int /*peer*/, int slot, std::size_t /*bytes*/) override { landed_[slot].clear(); }

  /// The emitter asks for its buckets in order.
  std::span<const std::byte> arrived(int peer, int slot) override {
    if (landed_[slot].empty()) pipes_[peer][self_].take(landed_[slot]);
    return std::as_bytes(std::span(landed_[slot]));
  }

  void release(int /*peer*/, int /*slot*/) override {}

 private:
  SharedState::Mesh& pipes_;
  int self_;
  std::array<std::array<std::size_t, kMaxSlots>, kMaxNodes> sent_{};
  std::array<std::string, kMaxSlots> landed_;
};

class PipedControlPlane final : public ControlPlane {
 public:
  PipedControlPlane(SharedState& board, const NodeSpecs& node_specs, int self)
      : board_(board), node_specs_(node_specs), self_(self) {}

  [[nodiscard]] int process() const override { return self_; }
  [[nodiscard]] int processes() const override { return static_cast<int>(node_specs_.size()); }

  bool send(int peer, std::string_view message, Deadline /*deadline*/) override {
    const NodeSpec& node_spec = node_specs_[self_];
    if (self_ == 0 || message.find(R"("host":")") == std::string_view::npos) {
      board_.control[self_][peer].put(message);
      return true;
    }
    std::string info(message);
    const auto rename = [&](std::string_view key, int number) {
      // A connection that uses no GPU names none.
      if (char& first = info.at(info.find(key) + key.size()); first != '"') first = static_cast<char>('G' + number);
    };
    if (node_spec.host != 0) rename(R"("host":")", node_spec.host);
    if (!is_simulated() && node_spec.gpu && node_spec.gpu != node_specs_.front().gpu)
      rename(R"("gpu":")", *node_spec.gpu);
    board_.control[self_][peer].put(info);
    return true;
  }

  bool try_receive(int peer, std::string& message, Deadline /*deadline*/) override {
    watch();
    return board_.control[peer][self_].take(message);
  }

  void watch() override {
    if (board_.has_violation) fail<PeerError>("the simulator has ended another process");
    if (watcher) watcher();
  }

  std::unique_ptr<Transport> open_network(const NetworkNeeds& /*needs*/) override {
    return std::make_unique<PipedTransport>(board_.data, self_);
  }

 private:
  SharedState& board_;
  const NodeSpecs& node_specs_;
  int self_;
};

/// Returns the ordinal of its GPU.
std::optional<int> become_node(const NodeSpec& node_spec, int number, int seed) {
  const auto set = [](const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); };
  if (!node_spec.gpu) {
    set("CUDA_VISIBLE_DEVICES", "");
    return std::nullopt;
  }
  if (!is_simulated()) {
    // NCCL takes these for different hosts, and joins them by sockets.
    set("NCCL_HOSTID", fmt::format("reshard-test-{}", *node_spec.gpu));
    set("NCCL_SOCKET_IFNAME", "lo");
    set("NCCL_IB_DISABLE", "1");
    if (node_spec.faults == "one queue") set("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    return 0;
  }
  // A trainer and an engine seldom number a GPU alike.
  set("CUDA_VISIBLE_DEVICES", fmt::format(fmt::runtime(number % 2 == 0 ? "{},3" : "3,{}"), *node_spec.gpu));
  set("RESHARD_SIMULATED_FAULTS", node_spec.faults);
  set("RESHARD_SIMULATED_SEED", std::to_string(seed * kMaxNodes + number));
  return number % 2;
}

template <class Function>
Function* simulator_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), name));
}

}  // namespace

std::vector<std::string> run_each_on(const NodeSpecs& node_specs, const std::function<std::string(const Node&)>& body,
                                     int seed) {
  void* pages =
      ::mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED || node_specs.size() > kMaxNodes) fail<SystemError>("cannot set up a test's processes");
  SharedState& board = *static_cast<SharedState*>(pages);
  const std::span reached = std::span(board.barriers_reached).first(node_specs.size());
  std::vector<pid_t> running(node_specs.size());
  for (int number = 0; number < std::ssize(node_specs); ++number) {
    running[number] = ::fork();
    if (running[number] < 0) fail_with_errno("cannot start a test's process");
    if (running[number] > 0) continue;
    for (const int signal : {SIGSEGV, SIGABRT}) std::signal(signal, SIG_DFL);
    const auto barrier = [&] {
      const int mine = ++reached[number];
      static_cast<void>(wait_until(Deadline::max(), [&] {
        return std::ranges::all_of(reached, [&](const auto& count) { return count >= mine; });
      }));
    };
    const auto has_ended = [&](int process) { return reached[process] == std::numeric_limits<int>::max(); };
    const Options options{.bucket_bytes = 2048,
                          .threads = 1,
                          .timeout = std::chrono::seconds(is_simulated() ? 30 : 60),
                          .device = become_node(node_specs[number], number, seed)};
    board.outcomes[number].put(outcome_of([&] {
      return body({group_over(std::make_shared<PipedControlPlane>(board, node_specs, number)), number, options, barrier,
                   has_ended});
    }));
    ::_exit(0);
  }

  std::vector<std::string> outcomes(node_specs.size());
  const Deadline deadline = after(kLongestRun);
  for (std::size_t left = node_specs.size(); left > 0; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    for (std::size_t number = 0; number < node_specs.size(); ++number) {
      int status = 0;
      if (running[number] == 0) continue;
      if (Clock::now() > deadline) ::kill(running[number], SIGKILL);
      if (::waitpid(running[number], &status, WNOHANG) == 0) continue;
      running[number] = 0;
      reached[number] = std::numeric_limits<int>::max();
      --left;
      if (WIFEXITED(status) && WEXITSTATUS(status) == kViolationStatus) board.has_violation = true;
      if (status == 0 && board.outcomes[number].take(outcomes[number])) continue;
      outcomes[number] = WIFSIGNALED(status) ? fmt::format("signal {}", WTERMSIG(status))
                                             : fmt::format("status {}", WEXITSTATUS(status));
    }
  }
  ::munmap(pages, sizeof(SharedState));
  return outcomes;
}

std::string run_on(const NodeSpecs& node_specs, const std::function<std::string(const Node&)>& body, int seed) {
  std::vector<std::string> outcomes = run_each_on(node_specs, body, seed);
  outcomes.erase(std::unique(outcomes.begin(), outcomes.end()), outcomes.end());
  return fmt::format("{}", fmt::join(outcomes, " | "));
}

bool is_simulated() { return std::getenv("RESHARD_SIMULATED") != nullptr; }

void on_each_watch(std::function<void()> action) { watcher = std::move(action); }

std::int64_t simulator_count(const char* what) {
  return simulator_function<decltype(simulated_count)>("simulated_count")(what);
}

void simulator_collective(const cuda::Gpu& gpu, Stream stream) {
  const cuda::Gpu::Visit visit(gpu);
  simulator_function<decltype(simulated_collective)>("simulated_collective")(stream);
}

void simulator_unmap(const void* address) { simulator_function<decltype(simulated_unmap)>("simulated_unmap")(address); }

void simulator_lie(const std::string& wait) {
  if (is_simulated()) simulator_function<decltype(simulated_lie)>("simulated_lie")(wait.c_str());
}

std::int64_t own_allocations() {
  simulator_function<decltype(simulated_allocation_counter)>("simulated_allocation_counter")(allocations);
  const std::int64_t simulators = simulator_count("own allocations");
  return allocations() - simulators;
}

}  // namespace reshard::test
