#include "resharder/transforms/pipeline.h"

namespace reshard::transforms {

/// A rank as it was before some passes. It is already held when it is acquired.
class Pipeline::EarlierRank final : public ReadableSource {
 public:
  explicit EarlierRank(TransformedSource& rank)
      : rank_(rank), layout_(rank.layout()), buffers_(local_buffers(layout_, rank.rank()).size()) {}

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_.rank(); }
  [[nodiscard]] std::span<const ConstMemory> acquire(Version version) override {
    return rank_.acquire(version).first(buffers_);
  }
  void read(std::size_t buffer, std::int64_t offset, Memory into) const override { rank_.read(buffer, offset, into); }

 private:
  TransformedSource& rank_;
  Layout layout_;
  std::size_t buffers_;
};

/// Where an exchange ends, in one process.
class Pipeline::WorkspaceSink final : public Sink {
 public:
  WorkspaceSink(Layout layout, int process, const Workspace& workspace, std::vector<Interval> bytes)
      : layout_(std::move(layout)),
        process_(process),
        workspace_(workspace),
        bytes_(std::move(bytes)),
        memory_(bytes_.size()) {}

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return process_; }
  [[nodiscard]] std::span<const Memory> begin(Version /*version*/) override {
    std::ranges::transform(bytes_, memory_.begin(), [&](Interval bytes) { return workspace_.bytes(bytes); });
    return memory_;
  }
  void commit(Version /*version*/) override {}
  void abort(Aftermath /*aftermath*/) noexcept override {}

 private:
  Layout layout_;
  int process_;
  const Workspace& workspace_;
  std::vector<Interval> bytes_;
  std::vector<Memory> memory_;
};

Pipeline::Pipeline(Layout layout, Subset only, const RankPlacement& placement, int process,
                   std::span<ShardSource* const> origins, int threads, std::unique_ptr<TransformDevice> gpu_device)
    : layout_(std::move(layout)),
      only_(std::move(only)),
      process_of_rank_(placement.source_process),
      processes_(static_cast<int>(placement.host.size())),
      process_(process),
      threads_(threads),
      own_rows_(static_cast<int>(tables_of(layout_).buffers.size())),
      workspace_(std::move(gpu_device)) {
  for (ShardSource* origin : origins) ranks_.emplace_back(*origin, layout_, workspace_);
}

std::vector<ShardSource*> Pipeline::sources() {
  std::vector<ShardSource*> sources;
  for (TransformedSource& rank : ranks_) sources.push_back(&rank);
  return sources;
}

void Pipeline::add_exchange(const Layout& wanted, std::vector<Interval> bytes, bool from_origins) {
  Step& step = steps_.emplace_back(Step{.from_origins = from_origins});
  for (TransformedSource& rank : ranks_) step.senders.push_back(std::make_unique<EarlierRank>(rank));
  step.receiver = std::make_unique<WorkspaceSink>(wanted, process_, workspace_, std::move(bytes));
  step.only.emplace();
  for (const Tensor& tensor : wanted.tensors()) step.only->push_back(tensor.name);
}

void Pipeline::add_tasks(std::vector<std::function<void()>> tasks, Interval bytes) {
  steps_.push_back({[this, tasks = std::move(tasks), bytes] {
    for (const std::function<void()>& task : tasks) task();
    if (std::ranges::any_of(ranks_, &TransformedSource::uses_gpu)) workspace_.gpu_device()->publish(bytes);
  }});
}

void Pipeline::connect(const Connect& connect) {
  for (Step& step : steps_) {
    if (step.task) continue;
    Endpoints endpoints{{}, {step.receiver.get()}};
    for (const auto& sender : step.senders) endpoints.sources.push_back(sender.get());
    step.exchange = connect(endpoints, std::exchange(step.only, {}), step.from_origins);
  }
}

Pipeline::Hold Pipeline::prepare(Version version, Collective& collective, Device& device, Stream stream) {
  Hold hold(this);
  collective.run_all("acquiring the weights", [&] {
    for (TransformedSource& rank : ranks_) rank.hold(version);
    // With no buffers, this only waits for the stream.
    device.bind({{}, {}, {}, stream, collective.deadline()});
  });
  traffic_ = {.memory = workspace_.footprint()};
  for (const Step& step : steps_) {
    if (step.task) {
      collective.run_all("transforming the weights", step.task);
      continue;
    }
    const ExchangeStats traffic = step.exchange(version, stream);
    traffic_.bytes_sent += traffic.bytes_sent;
    traffic_.bytes_received += traffic.bytes_received;
    traffic_.memory = traffic_.memory + traffic.memory;
  }
  return hold;
}

void Pipeline::Release::operator()(Pipeline* pipeline) const noexcept {
  for (TransformedSource& rank : pipeline->ranks_) rank.release();
}

}  // namespace reshard::transforms
