// The stored form of a Layout: its tables, as docs/formats.md describes them.

#include "interface/support/json.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <reshard/layout.h>

#include "interface/layout/builder.h"

namespace reshard {
namespace {

constexpr std::string_view kFormat = "reshard-layout";
// Version 2 added interleaves and addends. A layout with neither is still written as version 1.
constexpr std::int64_t kVersion = 2;

Json write(const std::vector<Interval>& intervals) {
  Json pairs = Json::array();
  for (const Interval& interval : intervals) pairs.push_back(Json::array({interval.begin, interval.end}));
  return pairs;
}

Json write(const Slice& slice) {
  const auto& [member, box, offset, strides, interleave, addend] = slice;
  Json json{{"member", member}, {"box", write(box)}, {"offset", offset}, {"strides", strides}};
  if (interleave != Interleave()) json["interleave"] = {{"axis", interleave.axis}, {"ways", interleave.ways}};
  if (addend != 0) json["addend"] = addend;
  return json;
}

bool fits_version_1(const Sharding& sharding) {
  return std::ranges::all_of(sharding.shards, [](const Shard& shard) {
    return std::ranges::all_of(
        shard.slices, [](const Slice& slice) { return slice.interleave == Interleave() && slice.addend == 0; });
  });
}

Json write(const Shard& shard) {
  Json slices = Json::array();
  for (const Slice& slice : shard.slices) slices.push_back(write(slice));
  return {
      {"ranks", shard.ranks}, {"shape", shard.shape}, {"parts", std::move(slices)}, {"padding", write(shard.padding)}};
}

Json write(const Sharding& sharding) {
  Json shards = Json::array();
  for (const Shard& shard : sharding.shards) shards.push_back(write(shard));
  return {{"members", sharding.members}, {"shares", std::move(shards)}};
}

Json write(const BufferRow& row, const std::vector<Tensor>& tensors) {
  Json names = Json::array();
  for (const int tensor : row.tensors) names.push_back(tensors[tensor].name);
  Json buffer{{"name", row.label.name}, {"dtype", to_string(row.label.dtype)}, {"cut", row.sharding}};
  buffer["tensors"] = std::move(names);
  if (row.label.delivery == Delivery::tensors) buffer["grouped"] = true;
  if (row.label.with_previous) buffer["with_previous"] = true;
  return buffer;
}

const Json& list(const Json& object, const char* key) {
  const Json& value = object.at(key);
  if (!value.is_array()) fail("'{}' is not a list", key);
  return value;
}

int read_index(const Json& value) {
  const std::int64_t index = as_integer(value);
  if (index < 0 || !std::in_range<int>(index)) fail("{} is out of range for an index", index);
  return static_cast<int>(index);
}

std::vector<Interval> read_intervals(const Json& pairs) {
  std::vector<Interval> intervals;
  for (const Json& pair : pairs) intervals.push_back({as_integer(pair.at(0)), as_integer(pair.at(1))});
  return intervals;
}

Slice read_slice(const Json& json) {
  Slice slice{read_index(json.at("member")), read_intervals(list(json, "box")), as_integer(json.at("offset")),
              as_integers(json.at("strides"))};
  if (const auto found = json.find("interleave"); found != json.end()) {
    slice.interleave = {as_integer(found->at("axis")), as_integer(found->at("ways"))};
  }
  if (const auto found = json.find("addend"); found != json.end()) {
    if (!found->is_number() || std::abs(found->get<double>()) > std::numeric_limits<float>::max()) {
      fail("'addend' is not a number within the range of F32");
    }
    slice.addend = found->get<float>();
  }
  return slice;
}

Shard read_shard(const Json& json) {
  Shard shard{{}, as_integers(json.at("shape")), {}, read_intervals(list(json, "padding"))};
  for (const Json& rank : list(json, "ranks")) shard.ranks.push_back(read_index(rank));
  for (const Json& slice : list(json, "parts")) shard.slices.push_back(read_slice(slice));
  return shard;
}

Layout read_layout(const Json& json) {
  if (json.value("format", "") != kFormat) fail("this is not a reshard layout: its 'format' is not '{}'", kFormat);
  if (const std::int64_t version = as_integer(json.at("version")); version < 1 || version > kVersion) {
    fail("the layout has format version {}, and this release reads versions 1 to {}", version, kVersion);
  }
  LayoutBuilder builder(as_integer(json.at("ranks")));
  std::vector<std::pair<int, std::vector<Shape>>> shardings;
  for (const Json& entry : list(json, "cuts")) {
    Sharding sharding;
    for (const Json& member : list(entry, "members")) sharding.members.push_back(as_integers(member));
    for (const Json& shard : list(entry, "shares")) sharding.shards.push_back(read_shard(shard));
    shardings.emplace_back(
        within(fmt::format("cut {}", shardings.size()), [&] { return builder.add_sharding(sharding); }),
        sharding.members);
  }
  for (const Json& entry : list(json, "buffers")) {
    BufferLabel label{entry.at("name").get<std::string>(), parse_dtype(entry.at("dtype").get<std::string>()),
                      entry.value("grouped", false) ? Delivery::tensors : Delivery::shards,
                      entry.value("with_previous", false)};
    const int sharding = read_index(entry.at("cut"));
    const Json& names = list(entry, "tensors");
    if (sharding >= std::ssize(shardings) || names.size() != shardings[sharding].second.size()) {
      fail("{} has {} tensors, and there is no cut {} for that many", label.name, names.size(), sharding);
    }
    std::vector<Tensor> members;
    for (const Json& name : names)
      members.push_back({name.get<std::string>(), shardings[sharding].second[members.size()]});
    builder.add_buffer(std::move(label), shardings[sharding].first, members);
  }
  return std::move(builder).build();
}

}  // namespace

std::string Layout::to_json() const {
  // Written row by row: a tree of the whole would take many times the memory of its text.
  const auto rows = [](const auto& table, const auto& write_row) {
    std::string text;
    for (const auto& row : table) text += (text.empty() ? "\n" : ",\n") + write_row(row).dump();
    return text;
  };
  const std::int64_t version = std::ranges::all_of(tables_->shardings, fits_version_1) ? 1 : kVersion;
  return reading_json([&] {
    return fmt::format(R"({{"format":"{}","version":{},"ranks":{},"cuts":[{}],"buffers":[{}]}})", kFormat, version,
                       ranks(), rows(tables_->shardings, [](const Sharding& sharding) { return write(sharding); }),
                       rows(tables_->buffers, [&](const BufferRow& row) { return write(row, tensors()); }));
  });
}

Layout Layout::from_json(std::string_view text) try {
  return reading_json([&] { return read_layout(parse_json(text)); });
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
