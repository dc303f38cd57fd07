#include <algorithm>
#include <limits>

#include "backends/checkpoints/torch/archive.h"
#include "backends/models/sharding.h"
#include "backends/trainers/megatron/checkpoint/readers.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;
using megatron::Key;
using megatron::Parameters;
using megatron::Settings;

constexpr std::string_view kFile = "model_optim_rng.pt";
constexpr std::int64_t kMaxGridSize = 4096;

std::optional<std::vector<int>> folder_numbers(std::string_view name) {
  for (const std::string_view pattern : {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"}) {
    if (auto numbers = numbers_in(name, pattern)) return numbers;
  }
  return std::nullopt;
}

/// The sizes that decide which ranks write a file, and what is in it.
struct Grid {
  int tp = 1;
  int pp = 1;
  int ep = 1;
  int etp = 1;

  /// The first ranks of a stage hold one copy of its dense weights and one of its experts, and write a file each.
  [[nodiscard]] int writers() const { return std::max(tp, ep * etp); }

  [[nodiscard]] std::string folder(int stage, int writer) const {
    return fmt::format("mp_rank_{:02}{}{}", writer % tp, pp > 1 ? fmt::format("_{:03}", stage) : "",
                       ep > 1 ? fmt::format("_{:03}", writer / etp % ep) : "");
  }

  bool operator==(const Grid&) const = default;
};

std::optional<Grid> saved_grid(const Settings& settings, std::int64_t experts) {
  if (!settings.find("tensor_model_parallel_size")) return std::nullopt;
  const auto size = [&](std::string_view name, int otherwise) {
    const std::int64_t value = settings.find(name).value_or(otherwise);
    if (value < 1 || value > kMaxGridSize) fail("{} is {}, and must be from 1 to {}", name, value, kMaxGridSize);
    return static_cast<int>(value);
  };
  const int tp = size("tensor_model_parallel_size", 1);
  const Grid grid{tp, size("pipeline_model_parallel_size", 1), size("expert_model_parallel_size", 1),
                  experts > 0 ? size("expert_tensor_parallel_size", tp) : tp};
  // A folder's name has no number for ETP. Under context parallelism, more ranks write than are needed.
  if (grid.etp > grid.tp || (grid.tp % grid.etp != 0 && size("context_parallel_size", 1) > 1)) {
    fail(
        "with expert_tensor_parallel_size {} and tensor_model_parallel_size {}, ranks overwrote each other's files, "
        "and parts of the experts are lost",
        grid.etp, grid.tp);
  }
  if (experts == 0 && grid.ep > 1) {
    fail("expert_model_parallel_size is {}, but the config describes a model without experts", grid.ep);
  }
  require_divisible(experts, "experts", "expert_model_parallel_size", grid.ep);
  return grid;
}

/// Without `args`, only the names of a dense model's folders say what they are.
Grid grid_of_names(const std::vector<std::string>& names, std::int64_t experts) {
  Grid grid;
  for (const std::string& name : names) {
    const std::vector<int> numbers = folder_numbers(name).value_or(std::vector{0});
    if (numbers.size() > (experts > 0 ? 1 : 2) || std::ranges::max(numbers) >= kMaxGridSize) {
      fail("it has no args, which are needed to tell what the folder {} holds", name);
    }
    grid.tp = grid.etp = std::max(grid.tp, numbers[0] + 1);
    if (numbers.size() > 1) grid.pp = std::max(grid.pp, numbers[1] + 1);
  }
  return grid;
}

/// The folder of the rank that saved `state`, if it can be told. A tool that writes every rank's file from one
/// process saves its own rank in each, but no random state.
std::optional<std::string> folder_of_writer(Value state, const Settings& settings, const Grid& grid) {
  const std::int64_t rank = settings.find("rank").value_or(-1);
  const std::int64_t stage_size = settings.find("world_size").value_or(0) / grid.pp;
  const bool usual_order = settings.find("use_tp_pp_dp_mapping").value_or(0) == 0 &&
                           (grid.ep == 1 || settings.find("context_parallel_size").value_or(1) == 1);
  if (!state.find("rng_state") || !usual_order || stage_size < grid.writers() || rank < 0 ||
      rank > std::numeric_limits<int>::max()) {
    return std::nullopt;
  }
  return grid.folder(static_cast<int>(rank / stage_size), static_cast<int>(rank % stage_size));
}

/// The state dict of each of a rank's virtual stages.
std::vector<Value> model_chunks(Value state) {
  if (const std::optional<Value> only = state.find("model")) return {*only};
  std::vector<Value> chunks{state.at("model0")};
  while (const std::optional<Value> next = state.find(fmt::format("model{}", chunks.size()))) chunks.push_back(*next);
  return chunks;
}

/// Appends the keys of `chunk`, and returns how many layers it has.
std::int64_t add_keys(Value chunk, std::vector<Key>& keys) {
  std::int64_t layers = 0;
  for (const auto& weight : weights_in(chunk)) {
    layers = std::max(layers, std::int64_t{keys.emplace_back(Key::parse(weight.first)).layer().value_or(-1)} + 1);
  }
  return layers;
}

class RankReader {
 public:
  RankReader(fs::path folder, const Config& config) : folder_(std::move(folder)) {
    Model model(config, {.mtp_layers = 0});
    experts_ = model.dimensions().experts;
    std::vector<std::string> names = list_folder(folder_);
    std::erase_if(names, std::not_fn(is_megatron_rank_folder));
    first_ = folder_ / names.at(0) / kFile;
    read_archive(first_, [&](const Archive& archive) {
      settings_ = megatron_settings_of(archive.root(), first_);
      if (settings_.empty()) settings_ = megatron_settings_near(folder_);
      const std::optional<Grid> saved = saved_grid(settings_, experts_);
      grid_ = saved ? *saved : grid_of_names(names, experts_);
      iteration_ = iteration_of(archive.root());
    });
    require_folders(names);
    const std::vector<Key> keys = number_layers();
    if (const std::int64_t count = count_mtp_layers(keys); count > 0) model = Model(config, {.mtp_layers = count});
    parameters_ = std::make_unique<const Parameters>(std::move(model), is_hybrid(keys, settings_));
    settings_.require_fit(parameters_->model(), parameters_->table(), config);
    if (has_unused_head() && !parameters_->model().dimensions().tied_head) {
      fail("{} is from a run that tied the head to the embedding, but {} does not set tie_word_embeddings",
           first_.string(), config.origin());
    }
    if (layers_.back().end != parameters_->layers()) {
      fail("{} holds {} layers under decoder.layers, but {} describes a model with {}", folder_.string(),
           layers_.back().end, config.origin(), parameters_->layers());
    }
  }

  [[nodiscard]] int ranks() const { return grid_.pp * grid_.writers(); }

  [[nodiscard]] std::vector<StoredBuffer> read(int rank) const {
    const int stage = rank / grid_.writers();
    const int writer = rank % grid_.writers();
    const fs::path path = file(stage, writer);
    return read_archive(path, [&](const Archive& archive) {
      const std::vector<Value> chunks = model_chunks(archive.root());
      require_same_save(archive.root(), path, chunks.size());
      std::vector<StoredBuffer> buffers;
      for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
        const std::size_t position = chunk * grid_.pp + stage;
        for (const auto& weight : weights_in(chunks[chunk])) {
          const Key key = Key::parse(weight.first);
          // The stage with the multi-token prediction layers keeps a copy of the embedding.
          if (position > 0 && (key.is_embedding() || (key.is_head() && has_unused_head()))) continue;
          read_or_refuse(buffers, path, weight.first, [&] {
            const StoredTensor stored = archive.tensor(weight.second);
            const std::string prefix = chunks.size() > 1 ? fmt::format("model{}.", chunk) : "";
            return with_copies(
                *parameters_, key,
                stored.as_buffer(prefix + weight.first, pieces_of(key, stored, layers_[position], writer)));
          });
        }
      }
      return buffers;
    });
  }

 private:
  static std::int64_t iteration_of(Value state) {
    const std::optional<Value> iteration = state.find("iteration");
    return iteration && iteration->kind() == Pickle::Kind::integer ? iteration->integer() : 0;
  }

  [[nodiscard]] fs::path file(int stage, int writer) const { return folder_ / grid_.folder(stage, writer) / kFile; }

  /// The stage with the MTP layers uses its copy of the embedding for a tied head. It allocates one all the same,
  /// which training leaves behind.
  [[nodiscard]] bool has_unused_head() const {
    const bool was_tied = settings_.find("untie_embeddings_and_output_weights") == 0 ||
                          settings_.find("share_embeddings_and_output_weights") == 1;
    return was_tied && grid_.pp > 1 && parameters_->model().dimensions().mtp_layers > 0;
  }

  void require_folders(const std::vector<std::string>& names) const {
    for (int stage = 0; stage < grid_.pp; ++stage) {
      for (int writer = 0; writer < grid_.writers(); ++writer) {
        if (std::ranges::binary_search(names, grid_.folder(stage, writer))) continue;
        fail("{} is missing from a checkpoint of tp={}, pp={}, ep={} and etp={}", file(stage, writer).string(),
             grid_.tp, grid_.pp, grid_.ep, grid_.etp);
      }
    }
  }

  void require_same_save(Value state, const fs::path& path, std::size_t chunks) const {
    if (iteration_of(state) != iteration_) {
      fail("it is from iteration {}, and {} is from {}", iteration_of(state), first_.string(), iteration_);
    }
    const Settings settings = megatron_settings_of(state, path);
    if (saved_grid(settings, experts_).value_or(grid_) != grid_ || chunks * grid_.pp != layers_.size()) {
      fail("it was saved with other parallel sizes than {}", first_.string());
    }
    // Nothing else in a file says which part of a tensor it holds.
    if (const auto home = folder_of_writer(state, settings, grid_); home && *home != path.parent_path().filename()) {
      fail("it was saved by rank {}, and belongs in {}", *settings.find("rank"), *home);
    }
  }

  /// Each chunk numbers its layers from 0. Counting them covers every way of dividing the layers.
  /// Returns the keys of each stage's first rank.
  std::vector<Key> number_layers() {
    std::vector<std::int64_t> counts;
    std::vector<Key> keys;
    for (int stage = 0; stage < grid_.pp; ++stage) {
      read_archive(file(stage, 0), [&](const Archive& archive) {
        const std::vector<Value> chunks = model_chunks(archive.root());
        if (stage == 0) counts.resize(chunks.size() * grid_.pp);
        if (counts.size() != chunks.size() * grid_.pp)
          fail("it has {} virtual stages, unlike the first", chunks.size());
        for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
          counts[chunk * grid_.pp + stage] = add_keys(chunks[chunk], keys);
        }
      });
    }
    std::int64_t total = 0;
    for (const std::int64_t count : counts) layers_.push_back({total, total += count});
    return keys;
  }

  [[nodiscard]] std::vector<Piece> pieces_of(Key key, const StoredTensor& stored, Interval layers, int writer) const {
    const std::int64_t experts = experts_ / grid_.ep;
    const std::int64_t first_expert = writer / grid_.etp % grid_.ep * experts;
    if (key.in_layer()) {
      const std::int64_t layer = key.layer() ? *key.layer() : layers.size();
      if (layer >= layers.size()) fail("it is not in one of the {} layers of its stage", layers.size());
      key.set_layer(layers.begin + layer);
    }
    if (key.grouped) return grouped_pieces(key, stored, {first_expert, first_expert + experts}, writer);
    if (key.in_expert()) {
      const std::int64_t expert = key.expert() ? *key.expert() : experts;
      if (expert >= experts) fail("it is not in one of the {} experts that the config leaves each rank", experts);
      key.set_expert(first_expert + expert);
    }

    const MegatronParameter parameter = parameters_->at(parameters_->name_of(key)).parameter;
    int parts = key.in_expert() ? grid_.etp : grid_.tp;
    const View view = megatron::whole_view(parameter, stored.shape.empty() ? 0 : stored.shape[0] * parts);
    if (parameter.or_whole && stored.shape == view.shape()) parts = 1;
    const View shard = shard_of(parameter, view, stored, parts, writer);
    if (stored.shape != shard.shape()) refuse_shape(stored, view, parts);
    return shard.pieces(whole(stored.shape), 0, stored.strides);
  }

  /// `weight1` is shaped [H, experts x 2I] and `weight2` [experts x I, H], but they are used as
  /// [experts, H, 2I] and [experts, I, H].
  [[nodiscard]] std::vector<Piece> grouped_pieces(Key key, const StoredTensor& stored, Interval experts,
                                                  int writer) const {
    if (stored.strides != row_major(stored.shape)) fail("it is not contiguous");
    std::vector<Piece> pieces;
    for (std::int64_t local = 0; local < std::max<std::int64_t>(experts.size(), 1); ++local) {
      key.set_expert(experts.begin + local);
      const MegatronParameter parameter = parameters_->at(parameters_->name_of(key)).parameter;
      const View view = megatron::whole_view(parameter, 0);
      const View shard = shard_of(parameter, view, stored, grid_.etp, writer).transpose(0, 1);
      Shape wanted = shard.shape();
      wanted[key.name.ends_with("linear_fc1.weight") ? 1 : 0] *= experts.size();
      if (stored.shape != wanted) refuse_shape(stored, view, grid_.etp);
      std::ranges::move(shard.pieces(whole(shard.shape()), local * element_count(shard.shape())),
                        std::back_inserter(pieces));
    }
    return pieces;
  }

  static View shard_of(const MegatronParameter& parameter, const View& view, const StoredTensor& stored, int parts,
                       int writer) {
    const bool lacks_rows = parameter.padded && view.shape()[0] % parts != 0;
    if (lacks_rows || !megatron::splits_into(parameter, parts)) refuse_shape(stored, view, parts);
    return megatron::shard_view(parameter, view, parts, writer % parts);
  }

  [[noreturn]] static void refuse_shape(const StoredTensor& stored, const View& view, int parts) {
    fail("it has the shape {}, but the config calls for {} shared among {} ranks", to_string(stored.shape),
         to_string(view.shape()), parts);
  }

  fs::path folder_;
  fs::path first_;  ///< The file that the others must agree with.
  std::int64_t experts_ = 0;
  std::unique_ptr<const Parameters> parameters_;
  Settings settings_;
  Grid grid_;
  std::int64_t iteration_ = 0;
  std::vector<Interval> layers_;  ///< Of each chunk, in the order of their layers.
};

}  // namespace

bool is_megatron_rank_folder(std::string_view name) { return folder_numbers(name).has_value(); }

std::optional<Contents> read_megatron_ranks(const fs::path& folder, const Config& config) {
  const auto reader = std::make_shared<const RankReader>(folder, config);
  return Contents{"megatron", reader->ranks(), [reader](int rank) { return reader->read(rank); }};
}

}  // namespace reshard::checkpoints
