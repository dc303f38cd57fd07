#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backends/models/megatron_table.h"
#include "backends/trainers/megatron/key.h"
#include "backends/trainers/megatron/settings.h"

namespace reshard::megatron {

/// Parameters finds, for any of Megatron's keys, what the model's family says of it.
class Parameters {
 public:
  /// A parameter, or the one segment of it that a distributed checkpoint stores under a key of its own.
  struct Entry {
    std::size_t place;  ///< In the table.
    MegatronParameter parameter;
  };

  /// A list of layers or experts that a name goes through without a number.
  struct Stack {
    std::size_t position;  ///< Where in the name the number belongs.
    /// Those that have the module which the name goes on with. The tensor has an axis over them.
    std::span<const int> numbers;
  };

  Parameters(Model model, bool hybrid);
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const MegatronTable& table() const { return table_; }
  /// Under kLayers. A HybridModel has more of them than the hub, if it counts attention and MLP apart.
  [[nodiscard]] std::int64_t layers() const;

  /// Spelt as in the table. The language model of a vision-language model may be trained by itself.
  [[nodiscard]] std::string name_of(const Key& key) const;
  [[nodiscard]] std::optional<Stack> first_stack(std::string_view name) const;
  /// Throws InputError if the model has no such parameter.
  [[nodiscard]] Entry at(const std::string& name) const;

  /// Further hub names of the parameter `key`. MTP layers share the embedding and the head in Megatron, but on the hub
  /// each may have its own copies, which engines load.
  [[nodiscard]] std::vector<std::string> copies_of(const Key& key) const;

 private:
  [[nodiscard]] std::optional<Entry> find(const std::string& name) const;
  [[nodiscard]] std::optional<Entry> find_segment(const std::string& name) const;

  /// For each module within the members of a list, the numbers of those that have it.
  using List = std::map<std::string_view, std::vector<int>>;

  Model model_;
  MegatronTable table_;
  std::string prefix_;                                ///< Of the language model.
  std::unordered_map<std::string_view, List> lists_;  ///< By what comes before the number.
};

/// Whether `keys`, which may be those of one rank, are a HybridModel's.
[[nodiscard]] bool is_hybrid(const std::vector<Key>& keys, const Settings& settings);

[[nodiscard]] std::int64_t count_mtp_layers(const std::vector<Key>& keys);

/// All of `parameter`. A vocabulary is padded to `rows`.
[[nodiscard]] View whole_view(const MegatronParameter& parameter, std::int64_t rows);

[[nodiscard]] bool splits_into(const MegatronParameter& parameter, std::int64_t parts);

/// What rank `index` of `parts` holds of `whole`, the whole_view() of a parameter that splits.
[[nodiscard]] View shard_view(const MegatronParameter& parameter, const View& whole, std::int64_t parts,
                              std::int64_t index);

}  // namespace reshard::megatron
