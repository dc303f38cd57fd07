#include "tests/backends/devices/cuda/simulator/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <thread>

#include <cuda.h>
#include <unistd.h>

#include "tests/backends/devices/cuda/simulator/controls.h"

namespace reshard::simulator {
namespace {

constexpr int kPatientTicks = 4;
constexpr int kSlowTicks = 400;

std::vector<std::string> listed_in(const char* variable, const char* otherwise) {
  const char* value = std::getenv(variable);
  std::istringstream text(value == nullptr ? otherwise : value);
  std::vector<std::string> words;
  for (std::string word; std::getline(text, word, ',');) words.push_back(word);
  return words;
}

Runtime& the_runtime() {
  static Runtime& runtime = *new Runtime;
  return runtime;
}

}  // namespace

thread_local std::vector<int> Runtime::contexts;
thread_local int Runtime::capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local const void* Runtime::unsettled = nullptr;

void end_with(const std::string& violation) {
  fmt::print(stderr, "simulated CUDA: {}\n", violation);
  ::_exit(kViolationStatus);
}

Runtime::Runtime()
    : counts{{"own allocations", 0}}, random_(std::stoul(listed_in("RESHARD_SIMULATED_SEED", "1").at(0))) {
  for (const std::string& gpu : listed_in("CUDA_VISIBLE_DEVICES", "0,1,2,3")) visible.push_back(std::stoi(gpu));
  for (const std::string& fault : listed_in("RESHARD_SIMULATED_FAULTS", "")) faults_.insert(fault);
}

int Runtime::current_gpu() const {
  demand(is_initialized && !contexts.empty(), "a call needs a current context, and the thread has none");
  return contexts.back();
}

const std::shared_ptr<Queue>& Runtime::queue_of(void* stream) {
  const int gpu = current_gpu();
  if (stream == nullptr) {
    std::shared_ptr<Queue>& queue = default_queues_[gpu];
    if (!queue) queues.push_back(queue = std::make_shared<Queue>(Queue{.gpu = gpu, .doing = "caller"}));
    return queue;
  }
  const auto found = streams.find(stream);
  demand(found != streams.end(), "a stream has been destroyed, or never was one");
  demand(found->second->gpu == gpu, "a stream is of another context than the current one");
  return found->second;
}

void Runtime::enqueue(Queue& queue, std::string doing, std::function<bool()> attempt) {
  if (!doing.empty() && queue.doing != "caller" && queue.doing != "nccl") queue.doing = doing;
  if (!doing.empty() && queue.doing == "caller" && doing != "collective") doing = "caller";
  const int delay = between(0, 9) == 0 ? between(20, 150) : between(0, 3);
  queue.waiting.push_back({std::move(attempt), is_faulty("slow " + doing) ? kSlowTicks : delay, queued_++, doing});
  ++queue.queued;
  quiet_ticks_ = 0;
}

std::int64_t Runtime::queued(std::string_view kind) const {
  std::int64_t count = 0;
  for (const std::shared_ptr<Queue>& queue : queues) {
    for (const Work& work : queue->waiting) count += (kind.empty() ? !work.kind.empty() : work.kind == kind) ? 1 : 0;
  }
  return count;
}

void Runtime::mind_captures(const char* call) const {
  demand(!is_faulty("capturing") || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL,
         "{} breaks the graph that another thread is capturing", call);
}

void Runtime::tick() {
  // With one hardware queue, as under CUDA_DEVICE_MAX_CONNECTIONS=1, work can block all that was queued after it.
  const bool in_order = is_faulty("one queue");
  const auto is_overtaking = [&](const Queue& queue) {
    return std::ranges::any_of(queues, [&](const std::shared_ptr<Queue>& other) {
      return other->gpu == queue.gpu && !other->waiting.empty() &&
             other->waiting.front().number < queue.waiting.front().number;
    });
  };
  // A host that only waits gains nothing by waiting longer, and on a busy machine each of its polls is slow.
  const int passed = ++quiet_ticks_ > kPatientTicks ? 40 : 1;
  for (const std::shared_ptr<Queue>& queue : queues) {
    while (!queue->waiting.empty() && !(in_order && is_overtaking(*queue))) {
      Work& work = queue->waiting.front();
      if (work.delay > 0) {
        work.delay -= passed;
        break;
      }
      if (!work.attempt()) break;
      quiet_ticks_ = 0;
      queue->waiting.pop_front();
      ++queue->ended;
    }
  }
  std::erase_if(queues,
                [](const std::shared_ptr<Queue>& queue) { return queue.use_count() == 1 && queue->waiting.empty(); });
}

Block* Runtime::find(std::uint64_t address) {
  auto found = blocks.upper_bound(address);
  if (found == blocks.begin()) return nullptr;
  Block& block = (--found)->second;
  return address - block.address < block.bytes ? &block : nullptr;
}

std::byte* Runtime::reach(int gpu, std::uint64_t address, std::size_t bytes, const char* who) {
  const Block* block = find(address);
  demand(block != nullptr && block->is_mapped, "{} touches {:#x}, which is pageable, freed or nothing", who, address);
  demand(bytes <= block->bytes - (address - block->address), "{} runs over the end of an allocation of {} bytes", who,
         block->bytes);
  demand(block->is_on_host() || block->gpu == gpu, "{} on GPU {} touches memory of GPU {}", who, gpu, block->gpu);
  return block->backing + (address - block->address);
}

Call::Call()
    : runtime_(the_runtime()),
      lock_(runtime_.mutex),
      allocations_before_(runtime_.count_allocations == nullptr ? -1 : runtime_.count_allocations()) {}

Call::~Call() {
  if (allocations_before_ < 0) return;
  runtime_.counts.find("own allocations")->second += runtime_.count_allocations() - allocations_before_;
}

void Call::finish(Queue& queue) {
  queue.is_awaited = true;
  ++runtime_.counts["device waits"];
  for (const std::uint64_t queued = queue.queued; queue.ended < queued;) {
    runtime_.tick();
    lock_.unlock();
    std::this_thread::yield();
    lock_.lock();
  }
}

}  // namespace reshard::simulator

using reshard::simulator::Call;

std::int64_t simulated_count(const char* what) {
  const Call call;
  if (const std::string_view name = what; name.starts_with("queued")) {
    return call->queued(name.substr(std::min(name.size(), sizeof("queued"))));
  }
  const auto found = call->counts.find(what);
  return found == call->counts.end() ? 0 : found->second;
}

void simulated_unmap(const void* address) { Call()->find(reinterpret_cast<std::uint64_t>(address))->is_mapped = false; }

void simulated_collective(void* stream) {
  using namespace reshard::simulator;
  const Call call;
  demand(Runtime::unsettled == nullptr, "a collective finds another communicator's call in its thread's variables");
  demand(call->queued("nccl") == 0, "a collective overlaps a transfer of another communicator");
  Queue& queue = *call->queue_of(stream);
  queue.is_awaited = false;
  call->enqueue(queue, "collective",
                [&queue, hangs = call->is_faulty("collective hangs")] { return queue.is_awaited && !hangs; });
}

void simulated_lie(const char* wait) { Call()->lie = wait; }

void simulated_allocation_counter(std::int64_t (*count)()) { Call()->count_allocations = count; }
