#include "tools/offline/base_model.h"

#include <algorithm>
#include <map>
#include <set>

#include "backends/checkpoints/output/config.h"
#include "backends/engines/hf.h"
#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

using ShapesByName = std::map<std::string_view, const Shape*>;

/// The OLD=NEW of a --rename that makes each of `extra` one of `unseen`, if there is one.
std::optional<std::string> rename_between(std::span<const Tensor> extra, const ShapesByName& unseen) {
  const std::string_view name = extra.front().name;
  // The shortest OLD comes first. It ends with a dot, or is empty.
  for (std::size_t cut = 0; cut < name.size(); ++cut) {
    if (cut > 0 && name[cut - 1] != '.') continue;
    const std::string_view from = name.substr(0, cut);
    for (const auto& [other, shape] : unseen) {
      if (!other.ends_with(name.substr(cut))) continue;
      const std::string to(other.substr(0, other.size() + cut - name.size()));
      const auto fits = [&](const Tensor& tensor) {
        const auto match = tensor.name.starts_with(from) ? unseen.find(to + tensor.name.substr(cut)) : unseen.end();
        return match != unseen.end() && *match->second == tensor.shape;
      };
      if ((to.empty() || to.ends_with('.')) && std::ranges::all_of(extra, fits)) return fmt::format("{}={}", from, to);
    }
  }
  return std::nullopt;
}

/// Trained weights under other names must not be dropped, since the base's would then be copied in their place.
[[noreturn]] void refuse_extra(std::span<const Tensor> extra, const ShapesByName& unseen, bool is_renamed) {
  if (const std::optional<std::string> rename = is_renamed ? std::nullopt : rename_between(extra, unseen)) {
    fail("the base model has no {}, but has such a tensor under another prefix; if it is the same, give --rename {}",
         extra.front().name, *rename);
  }
  for (const auto& [name, shape] : extra) {
    if (unseen.empty() || shape.size() != 3 || name.find("experts.") == std::string::npos) continue;
    fail(
        "the base model has no {}, and reshard does not know its form of these experts; leave out --like if it is "
        "quantised, or else save them with save_pretrained",
        name);
  }
  if (!unseen.empty()) {
    fail(
        "the base model has no {}, and the checkpoint has no {}; map names with --rename, and use --exclude only for "
        "what is not to be published",
        extra.front().name, unseen.begin()->first);
  }
  fail("the base model has no {}; drop it with --exclude, or map it with --rename", extra.front().name);
}

std::vector<std::string> find_dropped(const checkpoints::Checkpoint& trained, const Layout& base, bool is_renamed) {
  ShapesByName unseen;
  std::vector<Tensor> extra;
  for (const Tensor& tensor : base.tensors()) unseen.emplace(tensor.name, &tensor.shape);
  for (const Tensor& tensor : trained.layout.tensors()) {
    if (trained.adapter.contains(tensor.name)) continue;
    const auto match = unseen.extract(tensor.name);
    if (!match) {
      extra.push_back(tensor);
    } else if (extra.empty() && *match.mapped() != tensor.shape) {
      fail("{} has shape {}, but {} in the base model", tensor.name, to_string(tensor.shape),
           to_string(*match.mapped()));
    }
  }
  if (!extra.empty()) refuse_extra(extra, unseen, is_renamed);
  std::vector<std::string> names;
  names.reserve(unseen.size());
  for (const auto& [name, shape] : unseen) names.emplace_back(name);
  return names;
}

/// Adds the base's ranks to the checkpoint's, with only the tensors `names`, which are sorted.
void add_base_tensors(checkpoints::Checkpoint& checkpoint, const checkpoints::Checkpoint& base,
                      const std::vector<std::string>& names) {
  std::vector<std::vector<Buffer>> ranks(checkpoint.layout.ranks());
  for (int rank = 0; rank < checkpoint.layout.ranks(); ++rank) ranks[rank] = checkpoint.layout.buffers(rank);
  for (int rank = 0; rank < base.layout.ranks(); ++rank) {
    for (Buffer& buffer : ranks.emplace_back(base.layout.buffers(rank))) {
      std::erase_if(buffer.pieces,
                    [&](const Piece& piece) { return !std::ranges::binary_search(names, piece.tensor.name); });
    }
    checkpoint.places.push_back(base.places[rank]);
  }
  checkpoint.layout = Layout(ranks);
}

}  // namespace

Merged open_like(const std::filesystem::path& folder, checkpoints::OpenOptions options, const StoredModel& base,
                 Dropped dropped) {
  if (!options.config) options.config = base.checkpoint().config.origin();
  options.like = base.layout().tensors();
  checkpoints::Checkpoint checkpoint = checkpoints::Checkpoint::open(folder, options);
  checkpoint.assets = base.checkpoint().assets;
  std::vector<std::string> names =
      within(folder.string(), [&] { return find_dropped(checkpoint, base.layout(), !options.rename.empty()); });
  if (dropped != Dropped::omit && !names.empty() && base.is_quantized() &&
      !checkpoints::may_be_quantized(checkpoint.layout)) {
    fail("{} is quantised and {} is not, so the two cannot be mixed; choose --dtype and --dropped omit",
         base.inputs().front().string(), folder.string());
  }
  if (!names.empty() && dropped == Dropped::refuse) {
    fail("{} lacks {} of the base model's tensors, such as {}; choose --dropped copy or --dropped omit",
         folder.string(), names.size(), names.front());
  }
  if (!names.empty() && dropped == Dropped::copy) add_base_tensors(checkpoint, base.checkpoint(), names);
  std::set<std::string> omitted;
  if (dropped == Dropped::omit) omitted.insert(names.begin(), names.end());
  return {StoredModel(std::move(checkpoint), {folder, base.inputs().front()}, std::move(omitted)), std::move(names)};
}

Layout with_types_of(const StoredModel& base, const Layout& layout) {
  const std::vector<DType> base_types = stored_types(base.layout());
  std::map<std::string_view, DType> by_name;
  for (const Tensor& tensor : base.layout().tensors()) by_name.emplace(tensor.name, base_types[by_name.size()]);
  std::vector<DType> types;
  const std::vector<DType> held = stored_types(layout);
  for (const Tensor& tensor : layout.tensors()) {
    const DType from = held[types.size()];
    const DType to = types.emplace_back(by_name.at(tensor.name));
    if (!can_deliver(from, to)) {
      fail("{} is {}, which cannot be cast to the base model's {}; choose --dtype", tensor.name, to_string(from),
           to_string(to));
    }
  }
  return hf::layout(layout.tensors(), types, Delivery::shards);
}

}  // namespace reshard
