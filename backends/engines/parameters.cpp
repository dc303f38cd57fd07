#include "backends/engines/parameters.h"

#include <algorithm>

#include "backends/models/cutting.h"

namespace reshard::engines {
namespace {

bool is_of_vocabulary(Role role) { return role == Role::embedding || role == Role::head; }

Parameter fused(const Model& model, const Weight& first, const Fusion& fusion) {
  const Slot& slot = first.slot;
  const bool routed = is_routed_expert(slot.role);
  std::vector<const Weight*> weights;
  for (int expert = 0; expert < (routed ? model.dimensions().experts : 1); ++expert) {
    for (const Role role : fusion.roles) {
      weights.push_back(&model.at({role, slot.layer, routed ? expert : Slot::kNone, slot.bias}));
    }
  }
  const std::string& name = first.tensor.name;
  const std::string suffix = routed || slot.role == Role::router_bias ? "" : name.substr(name.rfind('.'));
  return {fmt::format("{}{}{}", name.substr(0, name.find(fusion.replaces)), fusion.name, suffix), weights,
          common_dtype(weights)};
}

}  // namespace

std::vector<Parameter> fuse(const Model& model, std::span<const Fusion> fusions) {
  std::vector<Parameter> parameters;
  for (const Weight& weight : model.weights()) {
    const Slot& slot = weight.slot;
    if (slot.expert > 0) continue;
    const auto fusion = std::ranges::find_if(fusions, [&](const Fusion& entry) {
      return std::ranges::find(entry.roles, slot.role) != entry.roles.end() &&
             std::ranges::all_of(entry.roles, [&](Role role) { return model.find(slot.with(role)) != nullptr; });
    });
    if (fusion == fusions.end()) {
      parameters.push_back({weight.tensor.name, {&weight}, weight.dtype});
    } else if (fusion->roles.front() == slot.role) {
      parameters.push_back(fused(model, weight, *fusion));
    }
  }
  return parameters;
}

void Cutter::add(const Parameter& parameter, const Holders& holders) {
  const std::vector<Tensor> members = tensors_of(parameter.weights);
  const Slot& slot = parameter.weights.front()->slot;
  const auto [cut, is_new] = cuts_.try_emplace({slot.role, slot.bias, members.size(), holders});
  if (is_new) {
    Cut made = cut_of(members);
    for (const auto& [portion, ranks] : holders)
      made.shares.emplace_back(share(parameter.weights, portion)).ranks = ranks;
    cut->second = builder_.add_cut(std::move(made));
  }
  builder_.add_buffer({parameter.name, parameter.dtype}, cut->second, members);
}

Share Cutter::share(std::span<const Weight* const> weights, const Portion& portion) const {
  const Role role = weights.front()->slot.role;
  const bool stacked = is_routed_expert(role);
  const std::int64_t in_a_slot =
      stacked ? std::ranges::count(weights, 0, [](const Weight* weight) { return weight->slot.expert; })
              : std::ssize(weights);
  const Interval slots = stacked ? portion.slots : Interval{0, 1};

  Share share{{}, shape_of(slice(*weights.front(), portion)), {}};
  for (std::int64_t member = 1; member < in_a_slot; ++member)
    share.shape[0] += slice(*weights[member], portion)[0].size();
  if (is_of_vocabulary(role)) share.shape[0] = portion.vocabulary / portion.ways;
  if (stacked) share.shape.insert(share.shape.begin(), slots.size());

  Packer packer(share);
  for (std::int64_t member = slots.begin * in_a_slot; member < slots.end * in_a_slot; ++member) {
    packer.append(member, slice(*weights[member], portion));
  }
  packer.pad();
  return share;
}

Box Cutter::slice(const Weight& weight, const Portion& portion) const {
  Box box = whole(weight.tensor.shape);
  const Role role = weight.slot.role;
  const std::optional<std::size_t> axis = parallel_axis(weight.slot);
  if (!axis) return box;
  if (is_of_vocabulary(role)) {
    require_divisible(portion.vocabulary, "rows of the padded vocabulary", portion.key, portion.ways);
    const Interval padded = chunk({0, portion.vocabulary}, portion.ways, portion.part);
    box[0] = {std::min(padded.begin, sizes_.vocabulary), std::min(padded.end, sizes_.vocabulary)};
  } else if ((role == Role::k || role == Role::v) && sizes_.kv_heads < portion.ways) {
    box[0] = chunk(box[0], sizes_.kv_heads, portion.part / (portion.ways / sizes_.kv_heads));
  } else {
    require_divisible(weight.tensor, *axis, portion.key, portion.ways);
    box[*axis] = chunk(box[*axis], portion.ways, portion.part);
  }
  return box;
}

}  // namespace reshard::engines
