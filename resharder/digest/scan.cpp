#include "resharder/digest/scan.h"

#include "interface/digest.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

/// With the strides of `view`, so that the copies go in the order of its memory.
MemoryView nowhere_like(MemoryView view) {
  view.buffer = Copy::kNowhere;
  return view;
}

}  // namespace

DigestScan::DigestScan(const LocalRanks& local, const std::function<bool(const Item&)>& wanted,
                       std::int64_t task_bytes) {
  TaskSplitter splitter(tasks_, task_bytes);
  const auto open = [&](const Item& item, std::uint64_t key) {
    items_.push_back(item);
    partials_.insert(partials_.end(), 2, {key});
    return static_cast<std::int32_t>(partials_.size() - 2);
  };
  for (const auto& [rank, buffers] : local.ranks()) {
    std::int32_t number = buffers.first_number;
    for (const LocalBuffer& local_buffer : buffers.local_buffers) {
      const DType dtype = local_buffer.row->label.dtype;
      for (const Slice& slice : local_buffer.shard->slices) {
        if (!wanted({rank, local_buffer.index, &slice})) continue;
        const Tensor& tensor = local.tables().tensors[local_buffer.row->tensors[slice.member]];
        if (slice.addend != 0) fail<SystemError>("{} has an addend, so it is not held as it is", tensor.name);
        const MemoryView view = view_of(number, dtype, slice, slice.box);
        splitter.add(0, slice.box, view, nowhere_like(view),
                     {open({rank, local_buffer.index, &slice}, digest::key_of(tensor)),
                      row_major(split_shape(tensor.shape, slice.interleave))});
      }
      if (!local_buffer.shard->padding.empty() && wanted({rank, local_buffer.index})) {
        const std::int32_t partial = open({rank, local_buffer.index}, 0);
        for (const Interval& range : local_buffer.shard->padding) {
          const MemoryView view = view_of(number, dtype, range);
          splitter.add(0, {range}, view, nowhere_like(view), {partial, view.strides});
          splitter.add(0, {range}, view_of(Copy::kZeros, dtype, range), nowhere_like(view),
                       {partial + 1, view.strides});
        }
      }
      ++number;
    }
  }
  splitter.close();
}

std::size_t DigestScan::most_partials(const LocalRanks& local) {
  std::size_t items = 0;
  for (const auto& [rank, buffers] : local.ranks()) {
    for (const LocalBuffer& local_buffer : buffers.local_buffers) items += local_buffer.shard->slices.size() + 1;
  }
  return 2 * items;
}

void DigestScan::run(Device& device, std::span<const Location> buffers) {
  for (PartialDigest& partial : partials_) partial = {partial.key};
  run_tasks(device, tasks_, {.copies = {}, .buffers = buffers, .partials = partials_});
}

Digest DigestScan::digest_of(std::size_t item) const {
  Digest digest = partials_[2 * item].digest;
  return digest -= partials_[2 * item + 1].digest;
}

}  // namespace reshard
