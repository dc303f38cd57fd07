#pragma once

#include <string>
#include <vector>

#include "backends/devices/cuda/gpu.h"
#include "support/fixture.h"
#include "tests/backends/devices/cuda/cluster.h"

namespace reshard::test {

/// A Fixture whose buffers are on its node's GPU, if it has one. The weights are only queued for upload when an update
/// begins, as a trainer's last step would be.
class GpuFixture {
 public:
  enum class Places {
    device,
    anywhere,  ///< Each buffer is on the GPU, pinned or pageable, and somewhere else in the next update.
    pageable,
  };

  GpuFixture(const Side& source, const Side& target, const Node& node, Places chosen = Places::device);
  GpuFixture(const GpuFixture&) = delete;
  GpuFixture& operator=(const GpuFixture&) = delete;
  ~GpuFixture();

  /// As Fixture's.
  void train(Version version);
  [[nodiscard]] std::string verdict(Version version);
  [[nodiscard]] std::string update(Connection& connection, Version version);

  /// The two halves of train(), around a change to the Fixture's memory; and the first half of verdict().
  void settle();
  void upload(Version version);
  void fetch();

  Fixture fixture;
  Places places;
  const cuda::Gpu* gpu;
  Stream stream = nullptr;

 private:
  /// Returns where the bytes of `host` will be.
  Memory place(Memory host, bool is_target, std::size_t draw);

  std::vector<Allocation> allocations_;
  std::vector<std::pair<Memory, Memory>> to_fetch_;
};

/// Connects, and runs updates with aligned and unaligned buffers. Returns the first verdict that is not right, or
/// "right"; and after it any warnings.
[[nodiscard]] std::string gpu_sync(const Side& source, const Side& target, const Node& node, const Options& options,
                                   GpuFixture::Places places = GpuFixture::Places::device);

/// A small mixture of experts, which many buckets of a Node's size do not hold.
[[nodiscard]] Side small_trainer(const std::string& spec = "fsdp2:shard=2");
[[nodiscard]] Side small_engine(const std::string& spec = "vllm:tp=2");
/// Takes whole tensors.
[[nodiscard]] Side small_loader();

}  // namespace reshard::test
