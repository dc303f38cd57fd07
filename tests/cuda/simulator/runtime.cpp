#include "cuda/simulator/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <thread>

#include <unistd.h>

#include "cuda/simulator/controls.h"

namespace reshard::simulator {
namespace {

constexpr int kPatientTicks = 4;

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
  demand(is_initialised && !contexts.empty(), "a call needs a current context, and the thread has none");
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
  if (!doing.empty() && queue.doing != "caller" && queue.doing != "nccl") queue.doing = std::move(doing);
  queue.waiting.push_back({std::move(attempt), between(0, 9) == 0 ? between(20, 150) : between(0, 3), queued_++});
  ++queue.queued;
  quiet_ticks_ = 0;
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

void Call::finish(const Queue& queue) {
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
  const auto found = call->counts.find(what);
  return found == call->counts.end() ? 0 : found->second;
}

void simulated_unmap(const void* address) { Call()->find(reinterpret_cast<std::uint64_t>(address))->is_mapped = false; }

void simulated_lie(const char* wait) { Call()->lie = wait; }

void simulated_allocation_counter(std::int64_t (*count)()) { Call()->count_allocations = count; }
