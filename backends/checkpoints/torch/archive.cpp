#include "backends/checkpoints/torch/archive.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "interface/layout/geometry.h"

namespace reshard::checkpoints {
namespace {

constexpr std::string_view kRebuildTyped = "torch._utils._rebuild_tensor_v2";
// For types that have no storage class, such as FP8: the storage is bytes, and the type follows the hooks.
constexpr std::string_view kRebuildUntyped = "torch._utils._rebuild_tensor_v3";
constexpr std::string_view kRebuildAsClass = "torch._tensor._rebuild_from_type_v2";
// An expanded mask or list of positions is small. A large one would turn a tiny file into a huge output.
constexpr std::int64_t kMaxExpandedElements = std::int64_t{1} << 24;

/// A tensor's function and arguments, which stand apart if it has attributes of its own.
struct Call {
  std::string_view function;
  Value arguments;
};

std::optional<Call> plain_call(Value value) {
  if (value.name().starts_with("torch._utils._rebuild_parameter")) value = value.arguments()[0];
  if (value.kind() != Pickle::Kind::object) return std::nullopt;
  Call call{value.name(), value.arguments()};
  if (const std::string_view type = subclass_of(value); type == "torch.Tensor" || type.ends_with(".Parameter")) {
    call = {call.arguments[0].name(), call.arguments[2]};
  }
  return call.function == kRebuildTyped || call.function == kRebuildUntyped ? std::optional(call) : std::nullopt;
}

DType storage_dtype(std::string_view storage) {
  using enum DType;
  static const std::map<std::string_view, DType> types{
      {"torch.BFloat16Storage", bf16}, {"torch.FloatStorage", f32},       {"torch.HalfStorage", f16},
      {"torch.DoubleStorage", f64},    {"torch.LongStorage", i64},        {"torch.IntStorage", i32},
      {"torch.ShortStorage", i16},     {"torch.CharStorage", i8},         {"torch.ByteStorage", u8},
      {"torch.BoolStorage", boolean},  {"torch.ComplexFloatStorage", c64}};
  if (!types.contains(storage)) fail("'{}' is not a kind of storage that reshard knows", storage);
  return types.at(storage);
}

/// How many elements lie from a tensor's first to its last. Throws InputError if that is out of bounds.
std::int64_t extent(const Shape& shape, const Strides& strides) {
  if (element_count(shape) == 0) return 0;
  std::int64_t last = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t steps = shape[axis] - 1;
    if (steps > 0 && (strides[axis] < 0 || strides[axis] > kMaxElements / steps)) {
      fail("the strides {} are negative or too large", to_string(strides));
    }
    last += steps * strides[axis];
  }
  return last + 1;
}

Interval locate_pickle(const Zip& zip, const InputFile& file) {
  if (zip.has("constants.pkl")) fail("it is a TorchScript program, not a state dict");
  if (zip.has("byteorder")) {
    const Interval order = zip.locate("byteorder", Zip::CheckCrc::now);
    if (order.size() != 6 || file.read(order.begin, order.size()) != "little")
      fail("its tensors are not little-endian");
  }
  return zip.locate("data.pkl", Zip::CheckCrc::now);
}

}  // namespace

StoredBuffer StoredTensor::as_buffer(std::string name, std::vector<Piece> pieces) const {
  Shape held = strides == row_major(shape) ? shape : Shape{extent(shape, strides)};
  return {{std::move(name), dtype, std::move(held), std::move(pieces)}, place};
}

StoredBuffer StoredTensor::holding(const Tensor& tensor, const Box& box) const {
  // Writers disagree on the shape of nothing.
  if (element_count(box) == 0 && element_count(shape) == 0) return {Buffer::holding(tensor, box, dtype), place};
  if (shape != shape_of(box)) {
    fail("the part {} of {} is stored with the shape {}", to_string(box), to_string(tensor.shape), to_string(shape));
  }
  return as_buffer(tensor.name, {{tensor, box, 0, strides}});
}

Archive::Archive(std::shared_ptr<const InputFile> file, Interval bytes)
    : file_(std::move(file)), zip_(*file_, bytes), pickle_(*file_, locate_pickle(zip_, *file_)) {}

StoredTensor Archive::tensor(Value value) const {
  const std::optional<Call> call = plain_call(value);
  if (!call) fail("expected a tensor, not {}", subclass_of(value).empty() ? value.describe() : subclass_of(value));
  const Value arguments = call->arguments;
  const Value storage = arguments[0].arguments();  // ("storage", class, key, device, elements)
  const bool typed = call->function == kRebuildTyped;
  if (const std::size_t flags = typed ? 6 : 7; arguments.size() > flags && !arguments[flags].is_none()) {
    if (!arguments[flags].entries().empty()) fail("the tensor is a negated or conjugated view");
  }

  StoredTensor tensor{typed ? storage_dtype(storage[1].name()) : dtype_named(arguments[6]),
                      arguments[2].integers(),
                      arguments[3].integers(),
                      {file_, 0}};
  const std::int64_t elements = element_count(tensor.shape);
  if (tensor.strides.size() != tensor.shape.size()) {
    fail("the strides {} do not go with the shape {}", to_string(tensor.strides), to_string(tensor.shape));
  }
  // Strides that no step is taken along may be anything.
  const Strides dense = row_major(tensor.shape);
  for (std::size_t axis = 0; axis < dense.size(); ++axis) {
    if (elements == 0 || tensor.shape[axis] == 1) tensor.strides[axis] = dense[axis];
  }
  if (elements == 0) return tensor;

  const Interval record = zip_.locate(fmt::format("data/{}", storage[2].text()));
  const std::int64_t available = record.size() / size_of(tensor.dtype);
  const std::int64_t offset = arguments[1].integer();
  const std::int64_t needed = extent(tensor.shape, tensor.strides);
  if (offset < 0 || offset > available - needed) {
    fail("the tensor takes {} elements from number {} on, but its storage has {}", needed, offset, available);
  }
  if (elements > std::max(needed, kMaxExpandedElements)) {
    fail("the tensor repeats {} stored elements to make {}", needed, elements);
  }
  tensor.place.offset = record.begin + offset * size_of(tensor.dtype);
  return tensor;
}

std::string_view subclass_of(Value value) {
  return value.name() == kRebuildAsClass ? value.arguments()[1].name() : std::string_view();
}

DType dtype_named(Value global) {
  const std::string_view name = global.name();
  return parse_dtype(name.substr(name.rfind('.') + 1));
}

std::vector<std::pair<std::string, Value>> weights_in(Value state_dict) {
  std::vector<std::pair<std::string, Value>> weights;
  std::unordered_set<std::string_view> names;
  for (const auto& [key, value] : state_dict.entries()) {
    const std::string_view name = key.text();
    if (!names.insert(name).second) fail("the state dict has two entries named {}", name);
    if (!value.is_none() && !is_extra_state(name)) weights.emplace_back(name, value);
  }
  return weights;
}

}  // namespace reshard::checkpoints
