#include "backends/checkpoints/torch/dcp.h"

#include <algorithm>
#include <limits>
#include <map>
#include <unordered_map>

#include "interface/layout/geometry.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMetadata = ".metadata";
constexpr std::string_view kRankMetadata = "__#.metadata";
constexpr std::string_view kRankData = "__#_#.distcp";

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
  static_cast<void>(element_count(shape));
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
  return matched;
}

/// The one file of metadata, or one for each rank up to the last that left any file.
std::vector<fs::path> metadata_files(const fs::path& folder) {
  const std::vector<std::string> names = list_folder(folder);
  const auto is_of_rank = [](const std::string& name) { return numbers_in(name, kRankMetadata).has_value(); };
  if (is_present(folder / kMetadata) || std::ranges::none_of(names, is_of_rank)) return {folder / kMetadata};

  int last = 0;
  for (const std::string& name : names) {
    for (const std::string_view pattern : {kRankMetadata, kRankData}) {
      if (const auto numbers = numbers_in(name, pattern)) last = std::max(last, numbers->front());
    }
  }
  std::vector<fs::path> files;
  while (std::ssize(files) <= last) {
    files.push_back(folder / fmt::format("__{}{}", files.size(), kMetadata));
    if (!is_present(files.back())) fail("{} is missing, and rank {} left files", files.back().string(), last);
  }
  return files;
}

}  // namespace

bool is_dcp_file(std::string_view name) {
  return name == kMetadata || name.ends_with(".distcp") || numbers_in(name, kRankMetadata);
}

Dcp::Dcp(fs::path folder, bool (*wanted)(const Entry&)) : folder_(std::move(folder)) {
  for (const fs::path& path : metadata_files(folder_)) {
    const InputFile file(path);
    Files files = within(path.string(), [&] { return read(Pickle(file, {0, file.size()}).root(), wanted); });
    for (auto& [name, chunks] : files) files_.emplace_back(file_within(folder_, name, path), std::move(chunks));
  }
  // Shorter names first, so that __2_0.distcp comes before __10_0.distcp.
  std::ranges::stable_sort(files_, {}, [](const auto& named) { return named.first.native().size(); });

  std::vector<bool> stored(entries_.size());
  for (auto& [name, chunks] : files_) {
    std::ranges::sort(chunks, {}, &Chunk::bytes);
    for (const Chunk& chunk : chunks) stored[chunk.entry] = true;
  }
  for (std::size_t number = 0; number < entries_.size(); ++number) {
    const Entry& entry = entries_[number];
    if (stored[number] || !entry.is_tensor || element_count(entry.shape) == 0) continue;
    fail("{}: the metadata lists {}, but no chunk of it", folder_.string(), entry.key);
  }
}

std::size_t Dcp::enter(Entry entry) {
  const auto [known, is_new] = entry_numbers_.try_emplace(entry.key, entries_.size());
  if (is_new) {
    entries_.push_back(std::move(entry));
  } else if (const Entry& first = entries_[known->second]; first != entry) {
    fail("it is {} of {}, but {} of {} on an earlier rank", to_string(entry.shape), to_string(entry.dtype),
         to_string(first.shape), to_string(first.dtype));
  }
  return known->second;
}

Dcp::Files Dcp::read(Value metadata, bool (*wanted)(const Entry&)) {
  const std::unordered_map<std::string_view, Value> paths = paths_by_key(metadata);
  std::vector<std::pair<Entry, Value>> described;
  std::unordered_map<std::string_view, Records> records;
  for (const auto& [key, description] : metadata.at("state_dict_metadata").entries()) {
    const auto path = paths.find(key.text());
    Entry entry{std::string(key.text()), {}, !description.name().ends_with(".BytesStorageMetadata")};
    if (path != paths.end()) entry.path = spell(path->second);
    if (entry.path.empty()) entry.path = {entry.key};
    if (!wanted(entry)) continue;
    if (!records.try_emplace(key.text()).second) fail("{} is listed twice", entry.key);
    described.emplace_back(std::move(entry), description);
  }
  for (const auto& record : metadata.at("storage_data").entries()) {
    if (const auto own = records.find(record.first.at("fqn").text()); own != records.end())
      own->second.push_back(record);
  }

  Files files;
  const auto add_chunks = [&](Entry entry, Value description) {
    std::vector<std::pair<Box, Value>> chunks;
    if (entry.is_tensor) {
      const Value properties = description.at("properties");
      entry.shape = description.at("size").integers();
      entry.dtype = dtype_named(properties.state().kind() == Pickle::Kind::tuple ? properties.state()[0]
                                                                                 : properties.at("dtype"));
      chunks = match_chunks(entry.shape, description.at("chunks"), records.at(entry.key));
    } else {
      for (const auto& [index, storage] : records.at(entry.key)) chunks.emplace_back(Box(), storage);
    }
    const std::size_t number = enter(std::move(entry));
    for (auto& [box, storage] : chunks) {
      files[std::string(storage.at("relative_path").text())].push_back({number, std::move(box), bytes_of(storage)});
    }
  };
  for (const auto& listed : described) within(listed.first.key, [&] { add_chunks(listed.first, listed.second); });
  return files;
}

std::vector<int> Dcp::files_with(const std::function<bool(std::size_t entry)>& chosen) const {
  std::vector<int> found;
  for (int file = 0; file < std::ssize(files_); ++file) {
    if (std::ranges::any_of(chunks(file), chosen, &Chunk::entry)) found.push_back(file);
  }
  return found;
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

}  // namespace reshard::checkpoints
