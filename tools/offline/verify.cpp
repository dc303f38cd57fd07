#include "tools/offline/verify.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include <fnmatch.h>

#include "backends/checkpoints/common/tied_head.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/models/model.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/host.h"
#include "resharder/plan/proof.h"

namespace reshard {
namespace {

// More would wait for the disk, and each takes memory.
constexpr int kMaxComparingThreads = 8;
constexpr std::int64_t kPaddingStepBytes = std::int64_t{1} << 20;

Both<checkpoints::Checkpoint> open_both(const Both<std::filesystem::path>& folders, checkpoints::OpenOptions options) {
  options.exclude_must_match = false;
  checkpoints::OpenOptions as_stored = options;
  as_stored.rename.clear();
  as_stored.keep = checkpoints::KeptForm::any;
  checkpoints::Checkpoint second = checkpoints::Checkpoint::open(folders[1], as_stored);
  options.like = second.layout.tensors();
  checkpoints::Checkpoint first = checkpoints::Checkpoint::open(folders[0], options);
  Both<checkpoints::Checkpoint> both{std::move(first), std::move(second)};
  for (const std::string& pattern : options.exclude) {
    const auto matches = [&](const std::string& name) { return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0; };
    if (std::ranges::none_of(both[0].excluded, matches) && std::ranges::none_of(both[1].excluded, matches)) {
      fail("no tensor of either checkpoint matches the pattern '{}' to exclude", pattern);
    }
  }
  return both;
}

std::optional<int> find_or_tie(const StoredIndex& index, const std::string& name) {
  const std::optional<int> number = index.find(name);
  if (number || name != checkpoints::kHeadName || !ties_head(index.checkpoint().config)) return number;
  return index.find("model.embed_tokens.weight");
}

/// Gives each tensor of either side its status, as far as that needs no values.
std::vector<TensorVerdict> pair_tensors(const Both<StoredIndex>& indices) {
  std::vector<TensorVerdict> verdicts;
  for (const int side : {0, 1}) {
    for (const Tensor& tensor : indices[side].checkpoint().layout.tensors()) {
      // As in an update, a tensor without elements needs no match.
      if (element_count(tensor.shape) == 0 && !indices[1 - side].find(tensor.name)) continue;
      if (side == 0 || !indices[0].find(tensor.name)) verdicts.push_back({tensor.name});
    }
  }
  for (TensorVerdict& verdict : verdicts) {
    for (const int side : {0, 1}) {
      if (const std::optional<int> number = find_or_tie(indices[side], verdict.name)) {
        verdict.forms[side] = {indices[side].dtype(*number), indices[side].shape(*number)};
      }
    }
    if (!verdict.forms[0] || !verdict.forms[1]) {
      verdict.status = TensorVerdict::Status::missing;
    } else if (verdict.forms[0]->shape != verdict.forms[1]->shape) {
      verdict.status = TensorVerdict::Status::misshapen;
    }
  }
  return verdicts;
}

std::int64_t bytes_of(const TensorVerdict& verdict) {
  return element_count(verdict.forms[0]->shape) * size_of(verdict.forms[0]->dtype);
}

void compare_values(const Both<StoredIndex>& indices, std::vector<TensorVerdict>& verdicts, const Tolerance& tolerance,
                    const ProgressCallback& progress) {
  std::vector<TensorVerdict*> pending;
  std::int64_t total = 0;
  for (TensorVerdict& verdict : verdicts) {
    if (verdict.agrees()) total += bytes_of(*pending.emplace_back(&verdict));
  }

  std::atomic<std::size_t> next = 0;
  std::mutex reporting;
  std::int64_t done = 0;
  const auto work = [&] {
    try {
      for (std::size_t turn = next++; turn < pending.size(); turn = next++) {
        TensorVerdict& verdict = *pending[turn];
        const auto stored = [&](int side) { return indices[side].at(*find_or_tie(indices[side], verdict.name)); };
        compare_tensors({stored(0), stored(1)}, tolerance, verdict);
        const std::scoped_lock lock(reporting);
        progress(done += bytes_of(verdict), total);
      }
    } catch (...) {
      next = pending.size();  // Stops the others.
      throw;
    }
  };
  const std::vector<int> cores = allowed_cores();
  std::vector<std::future<void>> workers(std::min(fair_share(cores, {&cores, 1}), kMaxComparingThreads));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) worker.get();
}

std::optional<std::int64_t> first_nonzero_element(const LocalBuffer& local_buffer, const checkpoints::Place& place) {
  const std::int64_t size = size_of(local_buffer.row->label.dtype);
  for (const Interval& padding : local_buffer.shard->padding) {
    for (std::int64_t at = padding.begin * size; at < padding.end * size; at += kPaddingStepBytes) {
      const std::string bytes =
          place.file->read(place.offset + at, std::min(kPaddingStepBytes, padding.end * size - at));
      if (const std::size_t nonzero = bytes.find_first_not_of('\0'); nonzero != std::string::npos) {
        return (at + static_cast<std::int64_t>(nonzero)) / size;
      }
    }
  }
  return std::nullopt;
}

void check_padding(const checkpoints::Checkpoint& checkpoint, std::vector<NonzeroPadding>& found) {
  // A trainer's padding may hold anything.
  if (checkpoint.format != checkpoints::kEngineShardsFormat) return;
  for (int rank = 0; rank < checkpoint.layout.ranks(); ++rank) {
    const std::vector<LocalBuffer> held = local_buffers(checkpoint.layout, rank);
    for (std::size_t buffer = 0; buffer < held.size(); ++buffer) {
      const checkpoints::Place& place = checkpoint.places[rank][buffer];
      if (const std::optional<std::int64_t> element = first_nonzero_element(held[buffer], place)) {
        found.push_back({place.file->path(), rank, held[buffer].row->label.name, *element});
      }
    }
  }
}

}  // namespace

bool Verdict::agrees() const { return padding.empty() && std::ranges::all_of(tensors, &TensorVerdict::agrees); }

Verdict verify(const Both<std::filesystem::path>& folders, const checkpoints::OpenOptions& options,
               const Tolerance& tolerance, const ProgressCallback& progress) {
  const Both<checkpoints::Checkpoint> checkpoints = open_both(folders, options);
  const Both<StoredIndex> indices{StoredIndex(checkpoints[0]), StoredIndex(checkpoints[1])};
  for (const int side : {0, 1}) within(folders[side].string(), [&] { prove_complete(indices[side].tensors()); });
  Verdict verdict{{checkpoints[0].folder, checkpoints[1].folder},
                  {checkpoints[0].format, checkpoints[1].format},
                  pair_tensors(indices),
                  {}};
  compare_values(indices, verdict.tensors, tolerance, progress);
  for (const checkpoints::Checkpoint& checkpoint : checkpoints) {
    check_padding(checkpoint, verdict.padding);
    checkpoint.confirm();
  }
  return verdict;
}

}  // namespace reshard
