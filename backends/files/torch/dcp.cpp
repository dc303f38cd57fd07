#include "backends/files/torch/dcp.h"

#include <algorithm>
#include <limits>
#include <map>
#include <unordered_map>

#include "interface/geometry.h"

namespace reshard::files {
namespace {

constexpr std::string_view kMetadata = ".metadata";

/// Pairs of a MetadataIndex and its _StorageInfo.
using Records = std::vector<std::pair<Value, Value>>;

std::unordered_map<std::string_view, Value> paths_by_key(Value metadata) {
  std::unordered_map<std::string_view, Value> paths;
  const std::optional<Value> planned = metadata.find("planner_data");
  if (!planned || planned->kind() != Pickle::Kind::dict) return paths;
  for (const auto& [key, path] : planned->entries()) paths.emplace(key.text(), path);
  return paths;
}

std::vector<std::string> spell(Value path) {
  std::vector<std::string> steps;
  for (const Value step : path.items()) {
    // A step into a list is a number.
    steps.push_back(step.kind() == Pickle::Kind::integer ? std::to_string(step.integer()) : std::string(step.text()));
  }
  return steps;
}

Interval bytes_of(Value storage) {
  const std::optional<Value> transforms = storage.find("transform_descriptors");
  if (transforms && transforms->size() > 0) fail("it is compressed or encoded with {}", (*transforms)[0].text());
  const std::int64_t offset = storage.at("offset").integer();
  const std::int64_t length = storage.at("length").integer();
  if (offset < 0 || length < 0 || length > std::numeric_limits<std::int64_t>::max() - offset) {
    fail("a chunk has {} bytes at offset {}", length, offset);
  }
  return {offset, offset + length};
}

/// Each chunk of a tensor, with its _StorageInfo. The two are listed apart, and meet at the chunk's offsets.
std::vector<std::pair<Box, Value>> match_chunks(const Shape& shape, Value chunks, const Records& records) {
  std::map<Shape, Value> unclaimed;
  for (const auto& [index, storage] : records) {
    const Shape offsets = index.at("offset").integers();
    if (!unclaimed.emplace(offsets, storage).second) fail("the chunk at {} is stored twice", to_string(offsets));
  }
  std::vector<std::pair<Box, Value>> matched;
  for (const Value chunk : chunks.items()) {
    const Shape offsets = chunk.at("offsets").integers();
    const Shape sizes = chunk.at("sizes").integers();
    if (element_count(sizes) == 0) continue;
    Box box = box_within(shape, offsets, sizes);
    const auto storage = unclaimed.extract(offsets);
    if (!storage) fail("the chunk {} is listed twice, or stored nowhere", to_string(box));
    matched.emplace_back(std::move(box), storage.mapped());
  }
  if (matched.empty() && element_count(shape) > 0) fail("no chunk of it is stored");
  return matched;
}

}  // namespace

Dcp::Dcp(std::filesystem::path folder, bool (*wanted)(const Entry&)) : folder_(std::move(folder)) {
  const InputFile file(folder_ / kMetadata);
  within(file.path().string(), [&] { read(Pickle(file, {0, file.size()}).root(), wanted); });
  // Shorter names first, so that __2_0.distcp comes before __10_0.distcp.
  std::ranges::stable_sort(files_, {}, [](const auto& named) { return named.first.size(); });
  for (auto& [name, chunks] : files_) std::ranges::sort(chunks, {}, &Chunk::bytes);
}

void Dcp::read(Value metadata, bool (*wanted)(const Entry&)) {
  const std::unordered_map<std::string_view, Value> paths = paths_by_key(metadata);
  std::vector<Value> descriptions;
  std::unordered_map<std::string_view, Records> records;
  for (const auto& [key, description] : metadata.at("state_dict_metadata").entries()) {
    const auto path = paths.find(key.text());
    Entry entry{std::string(key.text()), {}, !description.name().ends_with(".BytesStorageMetadata")};
    if (path != paths.end()) entry.path = spell(path->second);
    if (entry.path.empty()) entry.path = {entry.key};
    if (!wanted(entry)) continue;
    if (!records.try_emplace(key.text()).second) fail("{} is listed twice", entry.key);
    entries_.push_back(std::move(entry));
    descriptions.push_back(description);
  }
  for (const auto& record : metadata.at("storage_data").entries()) {
    if (const auto own = records.find(record.first.at("fqn").text()); own != records.end())
      own->second.push_back(record);
  }

  std::map<std::string_view, std::vector<Chunk>> files;
  for (std::size_t number = 0; number < entries_.size(); ++number) {
    Entry& entry = entries_[number];
    const auto add = [&](Box box, Value storage) {
      files[storage.at("relative_path").text()].push_back({number, std::move(box), bytes_of(storage)});
    };
    within(entry.key, [&] {
      if (!entry.is_tensor) {
        for (const auto& [index, storage] : records.at(entry.key)) add({}, storage);
        return;
      }
      const Value description = descriptions[number];
      const Value properties = description.at("properties");
      entry.shape = description.at("size").integers();
      entry.dtype = dtype_named(properties.state().kind() == Pickle::Kind::tuple ? properties.state()[0]
                                                                                 : properties.at("dtype"));
      for (auto& [box, storage] : match_chunks(entry.shape, description.at("chunks"), records.at(entry.key))) {
        add(std::move(box), storage);
      }
    });
  }
  for (auto& [name, chunks] : files) files_.emplace_back(name, std::move(chunks));
}

std::vector<int> Dcp::files_with(const std::function<bool(std::size_t entry)>& chosen) const {
  std::vector<int> found;
  for (int file = 0; file < std::ssize(files_); ++file) {
    if (std::ranges::any_of(chunks(file), chosen, &Chunk::entry)) found.push_back(file);
  }
  return found;
}

std::filesystem::path Dcp::path(int file) const {
  return file_within(folder_, files_.at(file).first, folder_ / kMetadata);
}

StoredTensor Dcp::tensor(const std::shared_ptr<const InputFile>& file, const Chunk& chunk) const {
  const Entry& entry = entries_[chunk.entry];
  file->require(chunk.bytes.begin, chunk.bytes.size());
  return within(fmt::format("{}: the chunk of {} at byte {}", file->path().string(), entry.key, chunk.bytes.begin),
                [&] {
                  const Archive archive(file, chunk.bytes);
                  StoredTensor stored = archive.tensor(archive.root());
                  if (stored.shape != shape_of(chunk.box) || stored.dtype != entry.dtype) {
                    fail("it is {} of {}, but {} says {} of {}", to_string(stored.shape), to_string(stored.dtype),
                         kMetadata, to_string(shape_of(chunk.box)), to_string(entry.dtype));
                  }
                  return stored;
                });
}

}  // namespace reshard::files
