#include "tools/offline/verify.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "commands.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"
#include "names.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

using Status = TensorVerdict::Status;

constexpr std::size_t kTensorsShown = 10;
constexpr Both<const char*> kSides{"first", "second"};

const char* to_word(Status status) {
  constexpr std::array kWords{"same", "close", "different", "misshapen", "missing"};
  return kWords.at(static_cast<std::size_t>(status));
}

/// With the fewest digits that tell it from its neighbours. JSON has no numbers for NaN and infinity.
std::string format_value(double value) {
  if (std::isnan(value)) return "nan";
  const bool is_float = std::abs(value) <= std::numeric_limits<float>::max() && static_cast<float>(value) == value;
  return is_float ? fmt::format("{}", static_cast<float>(value)) : fmt::format("{}", value);
}

Json describe(const Mismatch& mismatch) {
  Json box = Json::array();
  for (const Interval& axis : mismatch.bounds) box.push_back(Json::array({axis.begin, axis.end}));
  Json described{{"elements", mismatch.elements}, {"box", std::move(box)}, {"index", mismatch.example}};
  for (const int side : {0, 1}) {
    const auto& [ranks, value, rank, file] = mismatch.sides[side];
    described[kSides[side]] = {{"ranks", ranks}, {"value", format_value(value)}, {"file", file.string()}};
  }
  return described;
}

Json describe(const TensorVerdict& tensor) {
  Json described{{"name", tensor.name}, {"status", to_word(tensor.status)}};
  for (const int side : {0, 1}) {
    const std::optional<TensorVerdict::Form>& form = tensor.forms[side];
    described[kSides[side]] = form ? Json{{"dtype", to_string(form->dtype)}, {"shape", form->shape}} : Json();
  }
  if (tensor.status == Status::missing || tensor.status == Status::misshapen) return described;
  described["max_abs_error"] = tensor.errors.max_absolute;
  described["max_rel_error"] = tensor.errors.max_relative;
  described["rms_error"] = tensor.errors.root_mean_square;
  described["rounded"] = tensor.rounded;
  if (tensor.mismatch) described["mismatch"] = describe(*tensor.mismatch);
  return described;
}

Json describe(const Verdict& verdict) {
  Json tensors = Json::array();
  for (const TensorVerdict& tensor : verdict.tensors) tensors.push_back(describe(tensor));
  Json padding = Json::array();
  for (const auto& [file, rank, buffer, element] : verdict.padding) {
    padding.push_back({{"file", file.string()}, {"rank", rank}, {"buffer", buffer}, {"element", element}});
  }
  Json described{{"same", verdict.agrees()}, {"tensors", std::move(tensors)}, {"nonzero_padding", std::move(padding)}};
  for (const int side : {0, 1}) {
    described[kSides[side]] = {{"folder", verdict.folders[side].string()}, {"format", verdict.formats[side]}};
  }
  return described;
}

void print_mismatch(const TensorVerdict& tensor, const Mismatch& mismatch) {
  const auto ranks = [&](int side) {
    const std::vector<int> numbers(mismatch.sides[side].ranks.begin(), mismatch.sides[side].ranks.end());
    return fmt::format("rank{} {} of the {}", numbers.size() == 1 ? "" : "s", format_ranges(numbers), kSides[side]);
  };
  print_line("{}: {} of {} differ{}, within {}", tensor.name, mismatch.elements,
             count_of(element_count(tensor.forms[0]->shape), "element"), mismatch.elements == 1 ? "s" : "",
             to_string(mismatch.bounds));
  print_line("  held by {} and {}", ranks(0), ranks(1));
  for (const int side : {0, 1}) {
    const Mismatch::Side& found = mismatch.sides[side];
    print_line("  {} is {} ({}) on rank {}, in {}", to_string(mismatch.example), format_value(found.value),
               to_string(tensor.forms[side]->dtype), found.rank, found.file.string());
  }
  if (tensor.errors.max_absolute == 0) return;
  print_line("  error: max {:.3g}, max relative {:.3g}, rms {:.3g}", tensor.errors.max_absolute,
             tensor.errors.max_relative, tensor.errors.root_mean_square);
}

void print_fault(const TensorVerdict& tensor, const Both<std::filesystem::path>& folders) {
  if (tensor.mismatch) return print_mismatch(tensor, *tensor.mismatch);
  if (tensor.status == Status::missing) {
    return print_line("{}: only in {}", tensor.name, folders[tensor.forms[0] ? 0 : 1].string());
  }
  print_line("{}: {} in {}, but {} in {}", tensor.name, to_string(tensor.forms[0]->shape), folders[0].string(),
             to_string(tensor.forms[1]->shape), folders[1].string());
}

void print_agreement(const std::vector<TensorVerdict>& tensors) {
  std::vector<const TensorVerdict*> close;
  for (const TensorVerdict& tensor : tensors) {
    if (tensor.status == Status::close) close.push_back(&tensor);
  }
  if (close.empty()) return print_line("same: all {} are equal", count_of(tensors.size(), "tensor"));

  std::ranges::stable_sort(close, std::greater(), [](const auto* tensor) { return tensor->errors.max_absolute; });
  std::vector<std::vector<std::string>> rows{{"largest errors", "max", "max relative", "rms"}};
  for (const TensorVerdict* tensor : std::span(close).first(std::min(close.size(), kTensorsShown))) {
    const auto& [absolute, relative, rms] = tensor->errors;
    rows.push_back(
        {tensor->name, fmt::format("{:.3g}", absolute), fmt::format("{:.3g}", relative), fmt::format("{:.3g}", rms)});
  }
  print_table(rows);
  print_line("same within the tolerance; not exactly equal: {} of {}", close.size(),
             count_of(tensors.size(), "tensor"));
}

void print_disagreement(const Verdict& verdict, const Both<std::filesystem::path>& folders) {
  std::vector<const TensorVerdict*> faults;
  for (const TensorVerdict& tensor : verdict.tensors) {
    if (!tensor.agrees()) faults.push_back(&tensor);
  }
  // A real fault must not be lost among hundreds of casts.
  std::ranges::stable_sort(faults, {}, &TensorVerdict::rounded);
  const auto casts = std::ranges::count(faults, true, &TensorVerdict::rounded);
  for (const TensorVerdict* tensor : std::span(faults).first(std::min(faults.size(), kTensorsShown))) {
    print_fault(*tensor, folders);
  }
  if (faults.size() > kTensorsShown) print_line("and {} more; --json lists them all", faults.size() - kTensorsShown);
  for (const auto& [file, rank, buffer, element] : verdict.padding) {
    print_line("{}: padding is not zero at element {} on rank {}, in {}", buffer, element, rank, file.string());
  }

  std::string summary = fmt::format("different: {} of {}", faults.size(), count_of(verdict.tensors.size(), "tensor"));
  if (casts > 0) summary += fmt::format(", {} of them only by a cast; --rtol and --atol allow for that", casts);
  if (!verdict.padding.empty()) summary += ", and the padding of " + count_of(verdict.padding.size(), "buffer");
  print_line("{}", summary);
}

}  // namespace

ExitStatus run_verify(const VerifyArguments& arguments) {
  const Verdict verdict = [&] {
    ProgressLine line("comparing");
    return verify(arguments.folders, arguments.open, arguments.tolerance,
                  [&](std::int64_t done, std::int64_t total) { line.show(done, total); });
  }();
  if (arguments.json) {
    print_json(describe(verdict));
  } else {
    for (const int side : {0, 1}) print_line("read {} ({})", verdict.folders[side].string(), verdict.formats[side]);
    verdict.agrees() ? print_agreement(verdict.tensors) : print_disagreement(verdict, arguments.folders);
  }
  return verdict.agrees() ? kDone : kDifferent;
}

}  // namespace reshard::cli
