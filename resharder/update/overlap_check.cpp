#include "resharder/update/overlap_check.h"

#include <algorithm>
#include <mutex>
#include <span>

#include <pthread.h>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

using Entry = OverlapCheck::Entry;

std::mutex list_mutex;
OverlapCheck* first_listed = nullptr;  // A linked list, since an update must not allocate.
[[maybe_unused]] const int kForkHandler = pthread_atfork([] { list_mutex.lock(); }, [] { list_mutex.unlock(); },
                                                         [] { first_listed = nullptr, list_mutex.unlock(); });

/// Whether `outer` has each element of `inner` at the same address.
bool includes(const Entry& outer, const Entry& inner) {
  const Shard& large = *outer.local_buffer.shard;
  const Shard& small = *inner.local_buffer.shard;
  const DType dtype = inner.local_buffer.row->label.dtype;
  const std::int64_t shift = inner.begin - outer.begin;
  if (dtype != outer.local_buffer.row->label.dtype) return false;
  if (!small.padding.empty() && (shift != 0 || small.padding != large.padding)) return false;

  const auto name_of = [](const Entry& entry, const Slice& slice) -> const std::string& {
    return entry.tables->tensors[entry.local_buffer.row->tensors[slice.member]].name;
  };
  const auto lies_in = [&](const Slice& slice, const Slice& whole) {
    if (name_of(inner, slice) != name_of(outer, whole) || slice.interleave != whole.interleave) return false;
    if (!contains(whole.box, slice.box)) return false;
    for (std::size_t axis = 0; axis < slice.box.size(); ++axis) {
      if (slice.box[axis].size() > 1 && slice.strides[axis] != whole.strides[axis]) return false;
    }
    return (whole.offset + offset_within(whole.box, whole.strides, slice.box) - slice.offset) * size_of(dtype) == shift;
  };
  return std::ranges::all_of(small.slices, [&](const Slice& slice) {
    return std::ranges::any_of(large.slices, [&](const Slice& whole) { return lies_in(slice, whole); });
  });
}

void check_pair(const Entry& earlier, const Entry& later) {
  if (earlier.begin + earlier.bytes <= later.begin) return;
  if ((later.is_written && includes(earlier, later)) || (earlier.is_written && includes(later, earlier))) return;
  fail("{} of {} and {} of {} share memory, so writing one would change the other; give each its own{}",
       earlier.local_buffer.row->label.name, earlier.owner, later.local_buffer.row->label.name, later.owner,
       earlier.is_written && later.is_written ? ", or tie them in the trainer too" : "");
}

/// Goes through two sorted lists as one.
void check_sorted(std::span<const Entry* const> one, std::span<const Entry* const> other) {
  // Of the buffers so far, those that reach furthest.
  const Entry* written = nullptr;
  const Entry* read = nullptr;
  while (!one.empty() || !other.empty()) {
    if (one.empty() || (!other.empty() && other.front()->begin < one.front()->begin)) std::swap(one, other);
    const Entry& entry = *one.front();
    one = one.subspan(1);
    if (written != nullptr) check_pair(*written, entry);
    if (read != nullptr && entry.is_written) check_pair(*read, entry);
    const Entry*& furthest = entry.is_written ? written : read;
    if (furthest == nullptr || entry.begin + entry.bytes > furthest->begin + furthest->bytes) furthest = &entry;
  }
}

}  // namespace

void OverlapCheck::add(std::string_view owner, const Layout& layout, const LocalBuffer& local_buffer, bool is_written) {
  addresses_.emplace_back();
  sorted_.emplace_back();  // So that run() finds the room.
  entries_.push_back({owner, &tables_of(layout), local_buffer, is_written, local_buffer.bytes()});
}

void OverlapCheck::run() {
  if (is_checked_) return;
  sorted_.clear();
  for (std::size_t number = 0; number < entries_.size(); ++number) {
    Entry& entry = entries_[number];
    entry.begin = addresses_[number];
    if (entry.begin != nullptr && entry.bytes > 0) sorted_.push_back(&entry);
  }
  std::ranges::sort(sorted_, {}, [](const Entry* entry) { return std::pair(entry->begin, entry); });
  check_sorted(sorted_, {});
  is_checked_ = true;
}

OverlapCheck::Listing OverlapCheck::run_with_others() {
  run();
  const std::scoped_lock lock(list_mutex);
  for (const OverlapCheck* other = first_listed; other != nullptr; other = other->next_listed_) {
    check_sorted(sorted_, other->sorted_);
  }
  next_listed_ = std::exchange(first_listed, this);
  return Listing(this);
}

void OverlapCheck::Unlist::operator()(OverlapCheck* check) const noexcept {
  const std::scoped_lock lock(list_mutex);
  OverlapCheck** link = &first_listed;
  while (*link != nullptr && *link != check) link = &(*link)->next_listed_;
  if (*link == check) *link = check->next_listed_;
}

}  // namespace reshard
