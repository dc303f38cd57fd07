#include "api/verify/verify.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include <fnmatch.h>

#include "api/cores.h"
#include "api/verify/comparison.h"
#include "backends/files/engine_shards.h"
#include "backends/files/tied_head.h"
#include "backends/models/model.h"
#include "interface/fail.h"
#include "interface/geometry.h"
#include "resharder/proof.h"

namespace reshard {
namespace {

// More would wait for the disk, and each takes memory.
constexpr int kMaxComparingThreads = 8;
constexpr std::int64_t kPaddingStepBytes = std::int64_t{1} << 20;

Both<files::Checkpoint> open_both(const Both<std::filesystem::path>& folders, files::OpenOptions options) {
  options.exclude_must_match = false;
  files::Checkpoint first = files::Checkpoint::open(folders[0], options);
  options.rename.clear();
  Both<files::Checkpoint> both{std::move(first), files::Checkpoint::open(folders[1], options)};
  for (const std::string& pattern : options.exclude) {
    const auto matches = [&](const std::string& name) { return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0; };
    if (std::ranges::none_of(both[0].excluded, matches) && std::ranges::none_of(both[1].excluded, matches)) {
      fail("no tensor of either checkpoint matches the pattern '{}' to exclude", pattern);
    }
  }
  for (const int side : {0, 1}) within(folders[side].string(), [&] { prove_complete(Catalog(both[side].layout)); });
  return both;
}

std::optional<int> find_or_tie(const TensorIndex& index, const std::string& name) {
  const std::optional<int> number = index.find(name);
  if (number || name != files::kHeadName || !ties_head(index.checkpoint().config)) return number;
  return index.find("model.embed_tokens.weight");
}

/// Gives each tensor of either side its status, as far as that needs no values.
std::vector<TensorVerdict> pair_up(const Both<TensorIndex>& indices) {
  std::vector<TensorVerdict> verdicts;
  for (const int side : {0, 1}) {
    for (const Tensor& tensor : indices[side].checkpoint().layout.tensors()) {
      // As in an update, a tensor without elements needs no twin.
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

void compare_values(const Both<TensorIndex>& indices, std::vector<TensorVerdict>& verdicts, const Tolerance& tolerance,
                    const Progress& progress) {
  std::vector<TensorVerdict*> pending;
  std::int64_t total = 0;
  for (TensorVerdict& verdict : verdicts) {
    if (verdict.agrees()) total += bytes_of(*pending.emplace_back(&verdict));
  }

  std::atomic<std::size_t> next = 0;
  std::mutex reporting;
  std::int64_t done = 0;
  const auto work = [&] {
    Comparer comparer(tolerance);
    try {
      for (std::size_t turn = next++; turn < pending.size(); turn = next++) {
        TensorVerdict& verdict = *pending[turn];
        const auto stored = [&](int side) { return indices[side].at(*find_or_tie(indices[side], verdict.name)); };
        comparer.compare({stored(0), stored(1)}, verdict);
        const std::scoped_lock lock(reporting);
        if (progress) progress(done += bytes_of(verdict), total);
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

std::optional<std::int64_t> first_dirty_element(const Holding& holding, const files::Place& place) {
  const std::int64_t size = size_of(holding.row->label.dtype);
  for (const Interval& padding : holding.share->padding) {
    for (std::int64_t at = padding.begin * size; at < padding.end * size; at += kPaddingStepBytes) {
      const std::string bytes =
          place.file->read(place.offset + at, std::min(kPaddingStepBytes, padding.end * size - at));
      if (const std::size_t dirty = bytes.find_first_not_of('\0'); dirty != std::string::npos) {
        return (at + static_cast<std::int64_t>(dirty)) / size;
      }
    }
  }
  return std::nullopt;
}

void check_padding(const files::Checkpoint& checkpoint, std::vector<DirtyPadding>& found) {
  // A trainer's padding may hold anything.
  if (checkpoint.format != files::kEngineShardsFormat) return;
  for (int rank = 0; rank < checkpoint.layout.ranks(); ++rank) {
    const std::vector<Holding> held = holdings(checkpoint.layout, rank);
    for (std::size_t buffer = 0; buffer < held.size(); ++buffer) {
      const files::Place& place = checkpoint.places[rank][buffer];
      if (const std::optional<std::int64_t> element = first_dirty_element(held[buffer], place)) {
        found.push_back({place.file->path(), rank, held[buffer].row->label.name, *element});
      }
    }
  }
}

}  // namespace

bool Verdict::agrees() const { return padding.empty() && std::ranges::all_of(tensors, &TensorVerdict::agrees); }

Verdict verify(const Both<std::filesystem::path>& folders, const files::OpenOptions& options,
               const Tolerance& tolerance, const Progress& progress) {
  const Both<files::Checkpoint> checkpoints = open_both(folders, options);
  const Both<TensorIndex> indices{TensorIndex(checkpoints[0]), TensorIndex(checkpoints[1])};
  Verdict verdict{{checkpoints[0].folder, checkpoints[1].folder},
                  {checkpoints[0].format, checkpoints[1].format},
                  pair_up(indices),
                  {}};
  compare_values(indices, verdict.tensors, tolerance, progress);
  for (const files::Checkpoint& checkpoint : checkpoints) {
    check_padding(checkpoint, verdict.padding);
    checkpoint.confirm();
  }
  return verdict;
}

}  // namespace reshard
