#include "resharder/transforms/matrix_transform.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "interface/layout/casts.h"
#include "interface/lora.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

constexpr std::array kAdapterSuffixes{lora::kA, lora::kB, lora::kScale};

bool has_suffix(const Layout& layout, std::string_view suffix) {
  return std::ranges::any_of(layout.tensors(), [&](const Tensor& tensor) { return tensor.name.ends_with(suffix); });
}

/// One of the two layouts, with its tensors by name.
struct NamedTensors {
  explicit NamedTensors(const Layout& layout) : tensors(layout.tensors()), types(stored_types(layout)) {
    for (int number = 0; number < std::ssize(tensors); ++number) numbers.emplace(tensors[number].name, number);
  }

  [[nodiscard]] std::optional<int> find(std::string_view name, std::string_view suffix = {}) const {
    const auto found = numbers.find(std::string(name).append(suffix));
    return found == numbers.end() ? std::nullopt : std::optional(found->second);
  }

  std::span<const Tensor> tensors;
  std::vector<DType> types;
  std::unordered_map<std::string_view, int> numbers;
};

class TransformFinder {
 public:
  TransformFinder(const Layout& source, const Layout& target, const Subset& only, const QuantScheme& scheme)
      : tables_(tables_of(source)), source_(source), target_(target), target_index_(target), scheme_(scheme) {
    if (only) only_.emplace(only->begin(), only->end());
  }

  std::optional<MatrixTransform> find(int matrix) {
    const Tensor& tensor = source_.tensors[matrix];
    const std::optional<int> wanted = target_.find(tensor.name);
    if (!wanted || !covers(tensor.name)) return std::nullopt;
    const DType from = source_.types[matrix];
    const DType to = target_.types[*wanted];
    const bool is_matrix = tensor.shape.size() == 2;
    const bool is_adapted = std::ranges::any_of(kAdapterSuffixes, [&](std::string_view suffix) {
      return source_.find(tensor.name, suffix) && !target_.find(tensor.name, suffix);
    });
    const std::optional<int> scales = source_.find(tensor.name, scheme_.scale_suffix);

    MatrixTransform transform{matrix};
    if (is_matrix && scales && from == scheme_.code_type && (is_adapted || is_castable(to))) {
      check_scales(tensor, source_.tensors[*scales]);
      transform.scales = scales;
    }
    const bool has_values = transform.scales || is_castable(from);
    if (is_adapted) transform.adapter = adapter_of(tensor);
    if (is_adapted && !has_values) {
      fail("{} is {}, so an adapter cannot be merged into it", tensor.name, to_string(from));
    }
    transform.is_quantized = is_matrix && has_values && (transform.scales || !scales) && to == scheme_.code_type &&
                             target_.tensors[*wanted].shape == tensor.shape &&
                             target_.find(tensor.name, scheme_.scale_suffix);
    if (transform.is_quantized) check_target(tensor, *wanted);
    const bool is_changed = transform.scales || is_adapted || transform.is_quantized;
    if (!is_changed && !tables_.has_addend(matrix)) return std::nullopt;
    if (tables_.interleave_of(matrix) != Interleave()) {
      fail("the source interleaves {}, so it cannot be quantised, dequantised, merged or added to", tensor.name);
    }
    if (tensor.shape.size() > 2) fail("{} has an addend, so it may have at most two axes", tensor.name);
    // Values are rounded once: here if that is to bf16, and else by the copy.
    const DType of_values = is_changed && to == DType::bf16 ? DType::bf16 : DType::f32;
    transform.dtype = transform.is_quantized ? scheme_.code_type : of_values;
    return transform;
  }

 private:
  [[nodiscard]] bool covers(std::string_view name) const { return !only_ || only_->contains(name); }

  void check_scales(const Tensor& matrix, const Tensor& scales) const {
    const Shape expected = scheme_.scales_of(matrix).shape;
    if (scales.shape == expected) return;
    fail("{} has shape {}, but blocks of {} x {} in {} call for {}", scales.name, to_string(scales.shape),
         scheme_.block[0], scheme_.block[1], to_string(matrix.shape), to_string(expected));
  }

  [[nodiscard]] MatrixTransform::Adapter adapter_of(const Tensor& matrix) const {
    const auto part = [&](std::string_view suffix) {
      const std::optional<int> number = source_.find(matrix.name, suffix);
      if (!number) fail("the adapter of {0} lacks {0}{1}", matrix.name, suffix);
      return *number;
    };
    MatrixTransform::Adapter adapter{part(lora::kA), part(lora::kB), part(lora::kScale)};
    const Shape& a = source_.tensors[adapter.a].shape;
    const Shape& b = source_.tensors[adapter.b].shape;
    adapter.rank = a.empty() ? 0 : a.front();
    if (matrix.shape.size() != 2 || adapter.rank == 0 || a != Shape{adapter.rank, matrix.shape[1]} ||
        b != Shape{matrix.shape[0], adapter.rank}) {
      fail("{} has shape {}, but its adapter is {} times {}", matrix.name, to_string(matrix.shape), to_string(b),
           to_string(a));
    }
    if (const Tensor& scale = source_.tensors[adapter.scale]; !scale.shape.empty()) {
      fail("{} is not a scalar", scale.name);
    }
    return adapter;
  }

  void check_target(const Tensor& matrix, int wanted) {
    const std::string scales = scheme_.scales_of(matrix).name;
    if (target_index_.tables().interleave_of(wanted) != Interleave()) {
      fail("the target interleaves {}, so it cannot be quantised in blocks", matrix.name);
    }
    if (!covers(scales)) fail("the option 'only' has {}, so it needs {} too", matrix.name, scales);
    if (checked_forms_.insert(target_index_.form_of(wanted)).second) check_whole_blocks(matrix, wanted);
  }

  /// An engine has one scale for each block of its own shard, so that must be a block of the matrix too.
  void check_whole_blocks(const Tensor& matrix, int wanted) const {
    std::map<int, std::vector<const Box*>> by_rank;
    for (const TensorIndex::Region& region : target_index_.regions_of(wanted)) {
      for (const TensorIndex::Replica& replica : region.replicas) by_rank[replica.rank].push_back(&region.box);
    }
    for (const auto& [rank, boxes] : by_rank) {
      for (const Box* box : boxes) {
        std::vector<Box> left{intersect(scheme_.elements_of(scheme_.blocks_of(*box)), whole(matrix.shape)).value()};
        for (const Box* other : boxes) subtract(left, *other);
        if (left.empty()) continue;
        fail("target rank {} holds {} of {}, which splits a block of {} x {}", rank, to_string(*box), matrix.name,
             scheme_.block[0], scheme_.block[1]);
      }
    }
  }

  const LayoutTables& tables_;
  NamedTensors source_;
  NamedTensors target_;
  TensorIndex target_index_;
  const QuantScheme& scheme_;
  std::optional<std::unordered_set<std::string_view>> only_;
  std::set<int> checked_forms_;
};

}  // namespace

std::vector<MatrixTransform> find_matrix_transforms(const Layout& source, const Layout& target, const Subset& only,
                                                    const QuantScheme& scheme) {
  const auto source_has = [&](std::string_view suffix) { return has_suffix(source, suffix); };
  // Most connections need no transform, and are spared the indexes.
  if (tables_of(source).addends.empty() && !source_has(scheme.scale_suffix) &&
      !has_suffix(target, scheme.scale_suffix) && std::ranges::none_of(kAdapterSuffixes, source_has)) {
    return {};
  }
  TransformFinder finder(source, target, only, scheme);
  std::vector<MatrixTransform> transforms;
  for (int matrix = 0; matrix < std::ssize(source.tensors()); ++matrix) {
    if (const std::optional<MatrixTransform> transform = finder.find(matrix)) transforms.push_back(*transform);
  }
  return transforms;
}

}  // namespace reshard
