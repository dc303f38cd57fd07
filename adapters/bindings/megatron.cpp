#include "megatron.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "backends/trainers/megatron/trainer.h"
#include "layout.h"

namespace reshard::python {
namespace {

using namespace nb::literals;

megatron::LiveTensor read_tensor(nb::handle name, nb::handle shards) {
  megatron::LiveTensor tensor{nb::cast<std::string>(name), {}};
  for (const nb::handle shard : shards) {
    tensor.shards.push_back({nb::cast<std::string>(shard.attr("key")), nb::cast<Shape>(shard.attr("shape")),
                             read_box(shard.attr("box")), nb::cast<std::int64_t>(shard.attr("offset")),
                             nb::cast<Strides>(shard.attr("strides"))});
  }
  return tensor;
}

nb::tuple describe_rank(std::string_view config, std::string_view origin,
                        const std::map<std::string, std::int64_t>& settings, nb::handle named_shards) {
  std::vector<megatron::LiveTensor> tensors;
  for (const nb::handle pair : named_shards) tensors.push_back(read_tensor(pair[0], pair[1]));
  const megatron::LiveRank rank = megatron::describe_rank(
      Config(config, std::string(origin)), {"the Megatron model", {settings.begin(), settings.end()}}, tensors);
  nb::list all;
  for (const std::vector<Piece>& pieces : rank.pieces) {
    nb::list converted;
    for (const Piece& piece : pieces) converted.append(to_python(piece));
    all.append(converted);
  }
  return nb::make_tuple(all, rank.aliases);
}

}  // namespace

void bind_megatron(nb::module_& module) {
  module.def("describe_megatron_rank", &describe_rank, "config"_a, "origin"_a, "settings"_a, "tensors"_a);
}

}  // namespace reshard::python
