#include "tools/offline/base_model.h"

#include <algorithm>
#include <map>
#include <set>

#include "backends/checkpoints/common/tied_head.h"
#include "backends/checkpoints/output/config.h"
#include "backends/checkpoints/run_folder.h"
#include "backends/engines/hf.h"
#include "backends/models/architecture.h"
#include "backends/models/hub/data.h"
#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/quant_scheme.h"
#include "interface/support/json.h"
#include "tools/offline/trained_files.h"
#include "tools/offline/trained_settings.h"

namespace reshard {
namespace {

using ShapesByName = std::map<std::string_view, const Shape*>;

/// The old and the new prefix that make each of `extra` one of `unseen`, if there are such.
std::optional<std::pair<std::string, std::string>> rename_between(std::span<const Tensor> extra,
                                                                  const ShapesByName& unseen) {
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
        return match != unseen.end() && (*match->second == tensor.shape || checkpoints::may_be_tied(tensor.name));
      };
      if ((to.empty() || to.ends_with('.')) && std::ranges::all_of(extra, fits)) return {{std::string(from), to}};
    }
  }
  return std::nullopt;
}

/// Trained weights under other names must not be dropped, since the base's would then be copied in their place.
[[noreturn]] void refuse_extra(std::span<const Tensor> extra, const ShapesByName& unseen, bool is_renamed) {
  if (const auto rename = is_renamed ? std::nullopt : rename_between(extra, unseen)) {
    fail("the base model has no {}, but has such a tensor under another prefix; if it is the same, give --rename {}={}",
         extra.front().name, rename->first, rename->second);
  }
  for (const auto& [name, shape] : extra) {
    if (unseen.empty() || shape.size() != 3 || name.find("experts.") == std::string::npos) continue;
    fail(
        "the base model has no {}, and reshard does not know its form of these experts; leave out --like if it is "
        "quantised, or else save them with save_pretrained",
        name);
  }
  if (!unseen.empty()) {
    fail("the base model has no {}, and the checkpoint has no {}; map names with --rename, or leave out --like",
         extra.front().name, unseen.begin()->first);
  }
  fail("the base model has no {}; to keep it, leave out --like", extra.front().name);
}

/// A config may leave its size to the default.
std::int64_t vocabulary_of(const checkpoints::Checkpoint& model) {
  if (const auto size = hub::text_config_of(model.config).find_count({"vocab_size"})) return *size;
  std::int64_t rows = 0;
  for (const auto& [name, shape] : model.layout.tensors()) {
    if (shape.size() == 2 && checkpoints::may_be_tied(name)) rows = std::max(rows, shape.front());
  }
  return rows;
}

bool is_lm_head(std::string_view name) {
  return name == checkpoints::kHeadName || name == "language_model.lm_head.weight";
}

bool classifies(const checkpoints::Checkpoint& model) {
  return is_classifier(model.config) && std::ranges::any_of(model.layout.tensors(), is_classifier_head, &Tensor::name);
}

/// How the tensors of a checkpoint, whose config has the run's changes, differ from the base's.
struct Difference {
  std::vector<Tensor> extra;
  ShapesByName unseen;
};

Difference compare_with_base(const checkpoints::Checkpoint& trained, const StoredModel& base) {
  const bool has_scores = classifies(trained);
  const bool is_untied = !trained.config.flag("tie_word_embeddings", true);
  const bool only_base_is_quantized = base.is_quantized() && !checkpoints::may_be_quantized(trained.layout);
  const std::pair vocabularies{vocabulary_of(base.checkpoint()), vocabulary_of(trained)};
  const auto is_resized = [&](Shape from, const Shape& to) {
    return !from.empty() && std::exchange(from.front(), vocabularies.second) == vocabularies.first && from == to;
  };

  Difference difference;
  auto& [extra, unseen] = difference;
  for (const Tensor& tensor : base.layout().tensors()) unseen.emplace(tensor.name, &tensor.shape);
  if (has_scores || ties_head(trained.config))
    std::erase_if(unseen, [](const auto& entry) { return is_lm_head(entry.first); });
  for (const Tensor& tensor : trained.layout.tensors()) {
    const auto& [name, shape] = tensor;
    if (trained.adapter.contains(name)) continue;
    const auto match = unseen.extract(name);
    // A quantised base has these beside a weight, or in its place.
    std::size_t quantized = 0;
    if (only_base_is_quantized) {
      for (const char* end : {"_scale_inv", "_scale", "_blocks", "_scales"}) quantized += unseen.erase(name + end);
    }
    if (has_scores && is_classifier_head(name)) continue;
    if (!match) {
      if (quantized == 0 && !(is_untied && is_lm_head(name))) extra.push_back(tensor);
    } else if (extra.empty() && *match.mapped() != shape && !is_resized(*match.mapped(), shape)) {
      fail("{} has shape {}, but {} in the base model", name, to_string(shape), to_string(*match.mapped()));
    }
  }
  return difference;
}

/// The prefix that `base` has for its language model, which is all that `trained` is.
std::optional<std::pair<std::string, std::string>> prefix_of_text(const checkpoints::Checkpoint& trained,
                                                                  const StoredModel& base) {
  const auto [extra, unseen] = compare_with_base(trained, base);
  return extra.empty() ? std::nullopt : rename_between(extra, unseen);
}

/// Whether the run has a model's config, and not just a file of that name. Throws InputError if it is another model's.
bool has_own_config(const std::filesystem::path& folder, const Config& base) {
  const std::optional<std::filesystem::path> assets = checkpoints::RunFolder(folder).find_assets();
  if (!assets) return false;
  const Config own = Config::read(*assets);
  const std::string type = own.text("model_type");
  if (type == base.text("model_type")) return true;
  if (type.empty()) return false;
  // transformers saves Kimi-K2 under DeepSeek-V3's type, for one.
  if (type == hub::text_config_of(base).text("model_type") || own.architecture() == base.architecture()) return true;
  fail("{} has the model_type '{}', and the base model '{}'; if they are the same, give --config {}", own.origin(),
       type, base.text("model_type"), base.origin());
}

/// Gives `checkpoint` the base's config, with what its own has otherwise.
void take_base_config(checkpoints::Checkpoint& checkpoint, const Config& base, std::vector<std::string>& notes) {
  const std::string name = classifies(checkpoint) ? checkpoint.config.architecture() : base.architecture();
  checkpoint.config = with_trained_settings(base, checkpoint.config, notes);
  if (name == base.architecture()) return;
  Json settings = checkpoint.config.settings();
  settings["architectures"] = {name};
  checkpoint.config = checkpoint.config.with(settings);
  notes.push_back(fmt::format("kept from the run: the class {}", name));
}

void require_copies_fit(const checkpoints::Checkpoint& trained, const StoredModel& base, const ShapesByName& copied) {
  const std::int64_t before = vocabulary_of(base.checkpoint());
  if (before == vocabulary_of(trained)) return;
  for (const auto& [name, shape] : copied) {
    if (shape->size() == 2 && shape->front() == before &&
        (name.ends_with("head.weight") || checkpoints::may_be_tied(std::string(name)))) {
      fail("the base model's {} is for {} tokens, but the run has {}; choose --dropped omit", name, before,
           vocabulary_of(trained));
    }
  }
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
  const Config& base_config = base.checkpoint().config;
  const bool merges_config = !options.config && has_own_config(folder, base_config);
  if (!options.config && !merges_config) options.config = base_config.origin();
  options.like = base.layout().tensors();
  checkpoints::Checkpoint checkpoint = checkpoints::Checkpoint::open(folder, options);
  if (options.rename.empty() && is_text_only(checkpoint.config, base_config)) {
    if (const auto prefix = within(folder.string(), [&] { return prefix_of_text(checkpoint, base); })) {
      options.rename = {*prefix};
      checkpoint = checkpoints::Checkpoint::open(folder, options);
    }
  }

  std::vector<std::string> notes;
  if (merges_config) take_base_config(checkpoint, base_config, notes);
  const bool is_resized = vocabulary_of(checkpoint) != vocabulary_of(base.checkpoint());
  checkpoints::Replacements files = trained_files(base.checkpoint().assets, checkpoint.assets, is_resized, notes);
  checkpoint.assets = base.checkpoint().assets;

  std::vector<std::string> names;
  within(folder.string(), [&] {
    const auto [extra, unseen] = compare_with_base(checkpoint, base);
    if (!extra.empty()) refuse_extra(extra, unseen, !options.rename.empty());
    if (dropped == Dropped::copy) require_copies_fit(checkpoint, base, unseen);
    for (const auto& [name, shape] : unseen) names.emplace_back(name);
  });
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
  return {StoredModel(std::move(checkpoint), {folder, base.inputs().front()}, std::move(omitted)), std::move(names),
          std::move(notes), std::move(files)};
}

Layout with_types_of(const StoredModel& base, const Layout& layout) {
  const std::vector<DType> base_types = stored_types(base.layout());
  std::map<std::string_view, DType> by_name;
  for (const Tensor& tensor : base.layout().tensors()) by_name.emplace(tensor.name, base_types[by_name.size()]);
  const bool in_blocks = !checkpoints::block_scales(base.layout()).empty();
  const std::set<std::string> scales = checkpoints::block_scales(layout);

  std::vector<Tensor> tensors;
  std::vector<DType> types;
  const std::vector<DType> held = stored_types(layout);
  for (std::size_t index = 0; index < held.size(); ++index) {
    const Tensor& tensor = tensors.emplace_back(layout.tensors()[index]);
    if (by_name.contains(tensor.name + "_blocks")) {
      fail("the base model has {} in MXFP4, which reshard does not write; choose --dtype", tensor.name);
    }
    const DType from = held[index];
    if (scales.contains(tensor.name)) {
      types.push_back(from);
      continue;
    }
    // A new head gets the type of most others.
    const auto known = by_name.find(tensor.name);
    const DType to =
        types.emplace_back(known != by_name.end() ? known->second : prevailing_type(base.layout()).value_or(from));
    if (in_blocks && to == kBlockFp8.code_type && is_castable(from)) {
      tensors.push_back(kBlockFp8.scales_of(tensor));
      types.push_back(kBlockFp8.scale_type);
    } else if (!can_deliver(from, to)) {
      fail("{} is {}, which cannot be cast to the base model's {}; choose --dtype", tensor.name, to_string(from),
           to_string(to));
    }
  }
  return hf::layout(tensors, types, Delivery::shards);
}

}  // namespace reshard
