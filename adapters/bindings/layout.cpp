#include "layout.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <reshard/spec.h>

#include "backends/models/hub/hub_form.h"
#include "backends/models/hub/traits.h"
#include "backends/trainers/megatron/trainer.h"
#include "interface/layout/builder.h"
#include "interface/layout/casts.h"
#include "interface/layout/dtensor.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/layout/join.h"
#include "interface/support/fail.h"

namespace reshard::python {
namespace {

using namespace nb::literals;

nb::object layout_class(const char* name) { return nb::module_::import_("reshard._layout").attr(name); }

template <class Value>
Value read(nb::handle object, const char* field) {
  const nb::object found = object.attr(field);
  Value value{};
  if (!nb::try_cast(found, value)) fail("{} will not do as its {}", nb::repr(found).c_str(), field);
  return value;
}

DType read_dtype(nb::handle torch_dtype) {
  constexpr std::string_view kPrefix = "torch.";
  const std::string text = nb::repr(torch_dtype).c_str();
  if (!text.starts_with(kPrefix)) fail("{} is not a torch.dtype", text);
  return parse_dtype(std::string_view(text).substr(kPrefix.size()));
}

Box read_box(nb::handle ranges) {
  Box box;
  for (const nb::handle range : ranges) {
    if (!PyRange_Check(range.ptr()) || read<std::int64_t>(range, "step") != 1) {
      fail("{} is not a range with a step of 1", nb::repr(range).c_str());
    }
    box.push_back({read<std::int64_t>(range, "start"), read<std::int64_t>(range, "stop")});
  }
  return box;
}

Indices read_indices(nb::handle range) {
  if (!PyRange_Check(range.ptr()) || read<std::int64_t>(range, "step") < 1) {
    fail("{} is not a range with a positive step", nb::repr(range).c_str());
  }
  const auto [start, stop, step] = std::array{read<std::int64_t>(range, "start"), read<std::int64_t>(range, "stop"),
                                              read<std::int64_t>(range, "step")};
  if (start < 0 || stop < start || stop > kMaxElements) fail("{} is not within its tensor", nb::repr(range).c_str());
  return {start, stop == start ? 0 : (stop - start - 1) / step + 1, step};
}

Piece read_piece(nb::handle piece) {
  Tensor tensor{read<std::string>(piece, "name"), read<Shape>(piece, "shape")};
  std::vector<Indices> indices;
  for (const nb::handle range : piece.attr("box")) indices.push_back(read_indices(range));
  Slice slice =
      slice_with_steps(tensor.shape, indices, read<std::int64_t>(piece, "offset"), read<Strides>(piece, "strides"));
  slice.addend = read<float>(piece, "addend");
  return to_piece(std::move(tensor), std::move(slice));
}

Delivery read_delivery(std::string_view name) {
  if (name != "shards" && name != "tensors") fail("the delivery is 'shards' or 'tensors', not '{}'", name);
  return name == "shards" ? Delivery::shards : Delivery::tensors;
}

Buffer read_buffer(nb::handle object) {
  const auto name = read<std::string>(object, "name");
  return within(name, [&] {
    Buffer buffer{name,
                  read_dtype(object.attr("dtype")),
                  read<Shape>(object, "shape"),
                  {},
                  read_box(object.attr("padding")),
                  read_delivery(read<std::string>(object, "delivery")),
                  read<bool>(object, "with_previous")};
    for (const nb::handle piece : object.attr("pieces")) buffer.pieces.push_back(read_piece(piece));
    return buffer;
  });
}

nb::object to_python(DType dtype) { return nb::module_::import_("torch").attr(nb::cast(torch_name(dtype))); }

nb::tuple to_python(const Shape& shape) { return nb::tuple(nb::cast(shape)); }

nb::tuple to_python(const Box& box) {
  nb::list ranges;
  for (const Interval& interval : box) ranges.append(nb::handle(&PyRange_Type)(interval.begin, interval.end));
  return nb::tuple(ranges);
}

/// An interleaved piece becomes one for each of its ways, whose range has a step.
void append_piece(nb::list& list, const Piece& piece) {
  const auto& [tensor, box, offset, strides, interleave, addend] = piece;
  const auto append = [&, &whole = tensor, plus = addend](nb::handle ranges, std::int64_t start, const Strides& steps) {
    list.append(
        layout_class("Piece")(whole.name, to_python(whole.shape), nb::tuple(ranges), start, to_python(steps), plus));
  };
  if (interleave == Interleave()) return append(to_python(box), offset, strides);

  const auto [axis, ways] = interleave;
  Strides steps = strides.empty() ? row_major(shape_of(box)) : strides;
  const std::int64_t between_ways = steps[axis + 1];
  steps.erase(steps.begin() + axis + 1);
  for (std::int64_t way = box[axis + 1].begin; way < box[axis + 1].end; ++way) {
    nb::list ranges(to_python(bounds_of(box, interleave)));
    ranges[axis] = nb::handle(&PyRange_Type)(box[axis].begin * ways + way, box[axis].end * ways, ways);
    append(ranges, offset + (way - box[axis + 1].begin) * between_ways, steps);
  }
}

nb::tuple to_python(const std::vector<Piece>& pieces) {
  nb::list list;
  for (const Piece& piece : pieces) append_piece(list, piece);
  return nb::tuple(list);
}

nb::tuple buffers_of(const Layout& layout, int rank) {
  nb::list list;
  for (const auto& [name, dtype, shape, pieces, padding, delivery, with_previous] : layout.buffers(rank)) {
    list.append(layout_class("Buffer")(name, to_python(dtype), to_python(shape), to_python(pieces), to_python(padding),
                                       delivery == Delivery::shards ? "shards" : "tensors", with_previous));
  }
  return nb::tuple(list);
}

nb::dict tensors_of(const Layout& layout) {
  const nb::object info = layout_class("TensorInfo");
  const std::vector<DType> types = stored_types(layout);
  nb::dict tensors;
  for (std::size_t index = 0; index < types.size(); ++index) {
    const Tensor& tensor = layout.tensors()[index];
    tensors[nb::cast(tensor.name)] = info(to_python(tensor.shape), to_python(types[index]));
  }
  return tensors;
}

/// The layout in which rank `copy * layout.ranks() + r` holds what rank r of `layout` does.
Layout side_by_side(const Layout& layout, int copies) {
  if (copies == 1) return layout;
  return with_shardings(layout, std::int64_t{copies} * layout.ranks(), [&](Sharding& sharding) {
    for (Shard& shard : sharding.shards) {
      const std::vector<int> ranks = std::exchange(shard.ranks, {});
      for (int copy = 0; copy < copies; ++copy) {
        for (const int rank : ranks) shard.ranks.push_back(copy * layout.ranks() + rank);
      }
    }
  });
}

megatron::LiveTensor read_megatron_tensor(nb::handle name, nb::handle shards) {
  megatron::LiveTensor tensor{nb::cast<std::string>(name), {}};
  for (const nb::handle shard : shards) {
    tensor.shards.push_back({nb::cast<std::string>(shard.attr("key")), nb::cast<Shape>(shard.attr("shape")),
                             read_box(shard.attr("box")), nb::cast<std::int64_t>(shard.attr("offset")),
                             nb::cast<Strides>(shard.attr("strides"))});
  }
  return tensor;
}

nb::object describe_megatron_rank(std::string_view config, std::string_view origin,
                                  const std::map<std::string, std::int64_t>& settings, nb::handle named_shards) {
  const Config parsed(config, std::string(origin));
  if (find_family(parsed) == nullptr) return nb::none();
  std::vector<megatron::LiveTensor> tensors;
  for (const nb::handle pair : named_shards) tensors.push_back(read_megatron_tensor(pair[0], pair[1]));
  const megatron::LiveRank rank =
      megatron::describe_rank(parsed, {"the Megatron model", {settings.begin(), settings.end()}}, tensors);
  nb::list all;
  for (const std::vector<Piece>& pieces : rank.pieces) all.append(nb::list(to_python(pieces)));
  return nb::make_tuple(all, rank.aliases);
}

void bind_hub_form(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def(
          "pieces_of", [](const View& view, nb::handle held) { return to_python(view.pieces_of(read_piece(held))); },
          "held"_a);
  nb::class_<HubForm>(module, "HubForm")
      .def(
          "__init__",
          [](HubForm* form, std::string_view config, const std::map<std::string, Shape>& shapes,
             std::string_view data) {
            std::vector<Tensor> tensors;
            tensors.reserve(shapes.size());
            for (const auto& [name, shape] : shapes) tensors.push_back({name, shape});
            new (form) HubForm(Config(config, "the model's config"), tensors, {.data = data});
          },
          "config"_a, "shapes"_a, "data"_a = "")
      .def("name_of", &HubForm::name_of, "held"_a)
      .def(
          "rearranged",
          [](const HubForm& form, const std::string& name, const Shape& shape) {
            return form.rearranged({name, shape});
          },
          "name"_a, "shape"_a);
  nb::class_<Fp32Tensors>(module, "Fp32Tensors")
      .def(
          "__init__",
          [](Fp32Tensors* tensors, std::string_view config, std::string_view data) {
            new (tensors) Fp32Tensors(Config(config, "the model's config"), data);
          },
          "config"_a, "data"_a = "")
      .def(
          "has",
          [](const Fp32Tensors& tensors, std::string_view name, nb::handle dtype) {
            return tensors.has(name, read_dtype(dtype));
          },
          "name"_a, "dtype"_a);
}

}  // namespace

Layout read_buffers(nb::handle buffers) {
  LayoutBuilder builder(1);
  for (const nb::handle buffer : buffers) builder.add_buffer(read_buffer(buffer), {0});
  return std::move(builder).build();
}

void bind_layouts(nb::module_& module) {
  nb::class_<Layout>(module, "Layout")
      .def_static("from_json", &Layout::from_json, "text"_a, nb::call_guard<nb::gil_scoped_release>())
      .def_static(
          "from_spec",
          [](std::string_view spec, const std::filesystem::path& config, nb::handle dtype) {
            return make_layout(spec, config, {dtype.is_none() ? std::nullopt : std::optional(read_dtype(dtype))});
          },
          "spec"_a, "config"_a, "dtype"_a.none())
      .def("side_by_side", &side_by_side, "copies"_a, nb::call_guard<nb::gil_scoped_release>())
      .def("tensors", &tensors_of)
      .def("buffers", &buffers_of, "rank"_a);
  module.def("describe_megatron_rank", &describe_megatron_rank, "config"_a, "origin"_a, "settings"_a, "tensors"_a);
  bind_hub_form(module);
  nb::class_<dtensor::LocalShard>(module, "LocalShard")
      .def(
          "__init__",
          [](dtensor::LocalShard* shard, const Shape& shape, const std::vector<std::array<std::int64_t, 4>>& cuts,
             bool under_fsdp2) {
            std::vector<dtensor::Placement> placements;
            placements.reserve(cuts.size());
            for (const auto& [axis, parts, index, factor] : cuts)
              placements.push_back({static_cast<std::size_t>(axis), parts, index, factor});
            new (shard) dtensor::LocalShard(shape, std::move(placements), under_fsdp2);
          },
          "shape"_a, "placements"_a, "under_fsdp2"_a)
      .def("shape", [](const dtensor::LocalShard& shard) { return to_python(shard.shape()); })
      .def(
          "slices",
          [](const dtensor::LocalShard& shard, std::int64_t begin, std::int64_t end, std::int64_t offset,
             const Strides& strides) {
            nb::list all;
            for (const Slice& slice : shard.slices({begin, end}, offset, strides))
              all.append(nb::make_tuple(to_python(slice.box), slice.offset));
            return all;
          },
          "begin"_a, "end"_a, "offset"_a, "strides"_a);
}

}  // namespace reshard::python
