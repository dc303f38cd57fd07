#include <reshard/megatron.h>

#include "backends/models/sharding.h"

namespace reshard::megatron {
namespace {

std::vector<int> every_nth(int first, int step, int end) {
  std::vector<int> ranks;
  for (int rank = first; rank < end; rank += step) ranks.push_back(rank);
  return ranks;
}

}  // namespace

std::vector<int> Parallelism::dense_replicas(int stage, int tp_index) const {
  return every_nth(stage * tp * dp + tp_index, tp, (stage + 1) * tp * dp);
}

std::vector<int> Parallelism::expert_replicas(int stage, int ep_index, int etp_index) const {
  return every_nth(stage * tp * dp + ep_index * etp + etp_index, ep * etp, (stage + 1) * tp * dp);
}

std::vector<Interval> Parallelism::chunks(std::int64_t layers) const {
  if (pp == 1 && (vpp > 1 || first || last)) fail("vpp, first and last need pp of 2 or more");
  const std::int64_t rest = layers - first.value_or(0) - last.value_or(0);
  const int others = pp - (first ? 1 : 0) - (last ? 1 : 0);
  if (others == pp) require_divisible(layers, "layers", "pp", pp);
  if (others == 0 ? rest != 0 : (rest <= 0 || rest % others != 0)) {
    fail("first and last leave {} of the {} layers for the other {} stages of pp={}", rest, layers, others, pp);
  }

  std::vector<std::int64_t> per_stage(pp, others == 0 ? 0 : rest / others);
  per_stage.front() = first.value_or(per_stage.front());
  per_stage.back() = last.value_or(per_stage.back());
  for (const std::int64_t count : per_stage) require_divisible(count, "layers of one stage", "vpp", vpp);

  std::vector<Interval> chunks;
  for (int index = 0; index < pp * vpp; ++index) {
    const std::int64_t begin = chunks.empty() ? 0 : chunks.back().end;
    chunks.push_back({begin, begin + per_stage[index % pp] / vpp});
  }
  return chunks;
}

}  // namespace reshard::megatron
