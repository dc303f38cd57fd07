#include "backends/trainers/megatron/sharded_tensor.h"

#include <algorithm>
#include <iterator>

#include <fmt/ranges.h>

#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard::megatron {
namespace {

/// Adds what `shard` holds of `name`, whose own axes start at `axis` and whose first element lies at `offset`.
void add_held(const Parameters& parameters, const ShardedTensor& shard, const std::string& name, std::size_t axis,
              std::int64_t offset, Held& held) {
  if (const std::optional<Parameters::Stack> stack = parameters.first_stack(name)) {
    if (axis >= shard.shape.size() || shard.shape[axis] != std::ssize(stack->numbers)) {
      fail("it has the shape {}, but the config calls for a stack of {} under {}", to_string(shard.shape),
           std::ssize(stack->numbers), name.substr(0, stack->position - 1));
    }
    for (std::int64_t index = shard.box[axis].begin; index < shard.box[axis].end; ++index) {
      add_held(parameters, shard, std::string(name).insert(stack->position, fmt::format("{}.", stack->numbers[index])),
               axis + 1, offset + (index - shard.box[axis].begin) * shard.strides[axis], held);
    }
    return;
  }

  const auto [place, parameter] = parameters.at(name);
  if (!parameter.segment_names.empty()) {
    fail(
        "Megatron saves this tensor as {}; whole, the order of its rows depends on a TP size that is not saved with it",
        fmt::join(parameter.segment_names, ", "));
  }
  const auto own = static_cast<std::ptrdiff_t>(axis);
  const View view = whole_view(parameter, axis < shard.shape.size() ? shard.shape[axis] : 0);
  Shape wanted = view.shape();
  wanted.insert(wanted.begin(), shard.shape.begin(), shard.shape.begin() + own);
  if (shard.shape != wanted) {
    fail("it has the shape {}, but the config calls for {}", to_string(shard.shape), to_string(wanted));
  }
  std::ranges::move(view.pieces(Box(shard.box.begin() + own, shard.box.end()), offset,
                                Strides(shard.strides.begin() + own, shard.strides.end())),
                    std::back_inserter(held.pieces));
  held.places.push_back(place);
}

}  // namespace

Held held_by(const Parameters& parameters, const ShardedTensor& shard) {
  if (!contains(whole(shard.shape), shard.box) || shard.strides.size() != shard.box.size()) {
    fail("its part {} is not within its shape {}", to_string(shard.box), to_string(shard.shape));
  }
  const Key key = Key::parse(shard.key);
  if (key.grouped) fail("Megatron saves no such tensor in a distributed checkpoint");
  Held held;
  add_held(parameters, shard, parameters.name_of(key), 0, shard.offset, held);
  return held;
}

}  // namespace reshard::megatron
