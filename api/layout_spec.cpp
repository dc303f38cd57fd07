#include "api/layout_spec.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include <reshard/spec.h>

#include "backends/engines/hf.h"
#include "backends/trainers/fsdp/layouts.h"
#include "backends/trainers/megatron/layout.h"
#include "interface/layout/tables.h"
#include "interface/quant_scheme.h"
#include "interface/support/fail.h"
#include "interface/support/text.h"

namespace reshard {
namespace {

/// The "key=value,..." of a spec. Keys that nobody asks for are errors.
class Settings {
 public:
  explicit Settings(std::string_view text) {
    while (!text.empty()) {
      const std::string_view item = text.substr(0, text.find(','));
      text.remove_prefix(std::min(text.size(), item.size() + 1));
      const std::size_t equals = item.find('=');
      if (equals == std::string_view::npos) fail("'{}' is not of the form key=value", item);
      if (!values_.emplace(item.substr(0, equals), item.substr(equals + 1)).second) {
        fail("{} is given twice", item.substr(0, equals));
      }
    }
  }

  std::optional<std::string_view> text(std::string_view key) {
    known_.push_back(key);
    const auto node = values_.extract(key);
    return node ? std::optional(node.mapped()) : std::nullopt;
  }

  std::optional<int> find_size(std::string_view key) {
    const std::optional<std::string_view> value = text(key);
    if (!value) return std::nullopt;
    const int size = parse_number<int>(*value).value_or(0);
    if (size < 1 || size > kMaxRanks) fail("{} must be a whole number from 1 to {}, not '{}'", key, kMaxRanks, *value);
    return size;
  }

  int size(std::string_view key) { return find_size(key).value_or(1); }

  std::optional<bool> flag(std::string_view key) {
    const std::optional<std::string_view> value = text(key);
    if (value && value != "0" && value != "1") fail("{} must be 0 or 1, not '{}'", key, *value);
    return value ? std::optional(value == "1") : std::nullopt;
  }

  void require_no_more() const {
    if (values_.empty()) return;
    if (known_.empty()) fail("this layout takes no keys");
    fail("there is no key '{}'; the keys are {}", values_.begin()->first, fmt::join(known_, ", "));
  }

 private:
  std::map<std::string_view, std::string_view> values_;
  std::vector<std::string_view> known_;
};

/// The config cannot tell: transformers 5 also loads those that 4 wrote.
bool read_stacked(Settings& settings) {
  const std::optional<std::string_view> form = settings.text("experts");
  if (form && form != "stacked" && form != "separate") fail("experts must be stacked or separate, not '{}'", *form);
  return form == "stacked";
}

megatron::Parallelism read_megatron(Settings& settings) {
  const int tp = settings.size("tp");
  return {tp,
          settings.size("pp"),
          settings.size("vpp"),
          settings.size("dp"),
          settings.size("ep"),
          settings.find_size("etp").value_or(tp),
          settings.find_size("first"),
          settings.find_size("last"),
          settings.find_size("mtp").value_or(0),
          settings.flag("hybrid").value_or(false)};
}

vllm::Parallelism read_vllm(Settings& settings) {
  const int tp = settings.size("tp");
  const int ep = settings.size("ep");
  const int dp = settings.size("dp");
  const int pp = settings.size("pp");
  const std::string_view release = settings.text("release").value_or("0.35");
  if (release != "0.35" && release != "0.10") {
    fail("the tensor names of release '{}' are not known; those of 0.35 and 0.10 are", release);
  }
  if (std::int64_t{tp} * dp * pp > kMaxRanks) fail("tp x dp x pp exceeds {} ranks", kMaxRanks);
  if (release == "0.10" && dp * pp > 1) fail("dp and pp above 1 are not supported for release 0.10");
  if (ep != 1 && ep != tp * dp) fail("ep must be 1 or equal to tp x dp={}, not {}", tp * dp, ep);
  return {tp, pp, dp, ep > 1, release == "0.10" ? vllm::Release::v0_10 : vllm::Release::v0_35};
}

sglang::Parallelism read_sglang(Settings& settings) {
  const sglang::Parallelism grid{settings.size("tp"), settings.size("pp"), settings.size("dp"), settings.size("ep"),
                                 settings.flag("fuse")};
  if (std::int64_t{grid.tp} * grid.pp > kMaxRanks) fail("tp x pp exceeds {} ranks", kMaxRanks);
  if (grid.tp % grid.dp != 0) fail("dp={} must divide tp={}, which counts all ranks of a stage", grid.dp, grid.tp);
  if (grid.tp % grid.ep != 0) fail("ep={} must divide tp={}, which counts all ranks of a stage", grid.ep, grid.tp);
  return grid;
}

Layout whole_tensors(const Model& model, Delivery delivery) {
  std::vector<Tensor> tensors;
  std::vector<DType> types;
  for (const Weight& weight : model.weights()) {
    tensors.push_back(weight.tensor);
    types.push_back(weight.dtype);
    if (weight.dtype != DType::f8_e4m3) continue;
    tensors.push_back(kBlockFp8.scales_of(weight.tensor));
    types.push_back(DType::f32);
  }
  return hf::layout(tensors, types, delivery);
}

}  // namespace

LayoutSpec::LayoutSpec(std::string_view text)
    : text_(text), kind_(within(fmt::format("layout '{}'", text), [&] { return parse(text); })) {}

LayoutSpec::Kind LayoutSpec::parse(std::string_view text) {
  const std::string_view name = text.substr(0, text.find(':'));
  Settings settings(text.substr(std::min(text.size(), name.size() + 1)));
  const Kind kind = [&]() -> Kind {
    if (name == "hf") return Hf{};
    if (name == "fsdp1" || name == "fsdp2") {
      const bool is_flat = name == "fsdp1";
      return Fsdp{is_flat,
                  {settings.size("replicate"), settings.size("shard"), is_flat ? 1 : settings.size("tp"),
                   read_stacked(settings)}};
    }
    if (name == "megatron") return read_megatron(settings);
    if (name == "vllm") return read_vllm(settings);
    if (name == "sglang") return read_sglang(settings);
    fail("there is no layout named '{}'; there are hf, fsdp1, fsdp2, megatron, vllm and sglang", name);
  }();
  settings.require_no_more();
  return kind;
}

int LayoutSpec::mtp_layers() const {
  const auto* grid = std::get_if<megatron::Parallelism>(&kind_);
  return grid == nullptr ? 0 : grid->mtp;
}

std::optional<bool> LayoutSpec::stacks_experts(const Model& model) const {
  const auto* spec = std::get_if<Fsdp>(&kind_);
  if (spec == nullptr || std::ranges::find(model.weights(), 0, &Weight::expert) == model.weights().end())
    return std::nullopt;
  return spec->mesh.stacked_experts;
}

Layout LayoutSpec::layout(const Model& model, Delivery delivery) const {
  return within(fmt::format("layout '{}'", text_), [&] {
    if (is_hf()) return whole_tensors(model, delivery);
    if (mtp_layers() > 0 && !model.family().has_mtp()) fail("a {} model has no MTP layers", model.family().model_type);
    if (mtp_layers() != model.dimensions().mtp_layers) {
      fail("it has a place for {} MTP layers, and the model has {}", mtp_layers(), model.dimensions().mtp_layers);
    }
    if (delivery == Delivery::tensors) fail("only hf can be delivered as whole tensors");
    const auto quantized = std::ranges::find(model.weights(), DType::f8_e4m3, &Weight::dtype);
    if (!is_engine() && quantized != model.weights().end()) {
      fail("only hf and engines have a place for the scales of block FP8, which {} is in", quantized->tensor.name);
    }
    if (const auto* spec = std::get_if<Fsdp>(&kind_)) {
      return spec->is_flat ? fsdp::fsdp1_layout(model, spec->mesh) : fsdp::fsdp2_layout(model, spec->mesh);
    }
    if (const auto* grid = std::get_if<megatron::Parallelism>(&kind_)) return megatron::layout(model, *grid);
    if (const auto* grid = std::get_if<sglang::Parallelism>(&kind_)) return sglang::layout(model, *grid);
    return vllm::layout(model, std::get<vllm::Parallelism>(kind_));
  });
}

Layout make_layout(std::string_view spec, const std::filesystem::path& config, const SpecOptions& options) try {
  const LayoutSpec parsed(spec);
  Model model(Config::read(config), {.mtp_layers = parsed.mtp_layers()});
  if (options.dtype) model.set_dtype(*options.dtype);
  return parsed.layout(model, options.delivery);
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
