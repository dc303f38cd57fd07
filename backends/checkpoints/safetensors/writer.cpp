#include "backends/checkpoints/safetensors/writer.h"

#include <algorithm>

#include "backends/checkpoints/safetensors/reader.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

constexpr std::int64_t kDataAlignment = 64;
constexpr std::int64_t kMaxFileBytes = 5'000'000'000;  // A file is larger only if one tensor is.

/// The buffers of each file. Loaders need tensors to be aligned and the format allows no gaps, so the
/// widest types come first.
std::vector<std::vector<std::size_t>> split_into_files(std::span<const LocalBuffer> held, const Naming& naming) {
  std::vector<std::vector<std::size_t>> files(1);
  std::int64_t filled = 0;
  for (std::size_t index = 0; index < held.size(); ++index) {
    const std::int64_t bytes = held[index].bytes();
    if (bytes == 0 && naming.is_engine) continue;
    if (filled > 0 && filled + bytes > kMaxFileBytes) {
      files.emplace_back();
      filled = 0;
    }
    files.back().push_back(index);
    filled += bytes;
  }
  for (std::vector<std::size_t>& file : files) {
    std::ranges::stable_sort(file, std::greater(),
                             [&](std::size_t index) { return size_of(held[index].row->label.dtype); });
  }
  return files;
}

std::string hub_file_name(std::size_t part, std::size_t parts) {
  return parts == 1 ? "model.safetensors" : fmt::format("model-{:05}-of-{:05}.safetensors", part + 1, parts);
}

/// With its length in front.
std::string encode_header(const Json& entries) {
  std::string text = reading_json([&] { return entries.dump(); });
  const std::int64_t length = round_up(kLengthBytes + std::ssize(text), kDataAlignment) - kLengthBytes;
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace

RankWriter::RankWriter(const std::filesystem::path& folder, const Layout& layout, int rank, const Naming& naming) {
  const std::vector<LocalBuffer> held = local_buffers(layout, rank);
  const std::vector<std::vector<std::size_t>> parts = split_into_files(held, naming);
  starts_.resize(held.size());
  Json weight_map;
  std::int64_t total = 0;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    const std::string name =
        naming.is_engine ? naming.engine_file(rank, layout.ranks(), part).string() : hub_file_name(part, parts.size());
    Json entries{{"__metadata__", {{"format", "pt"}, {kCopiedKey, naming.copied}}}};
    if (naming.is_engine) entries["__metadata__"][kOwnNameKey] = name;
    std::int64_t end = 0;
    const std::span<const std::string> ones =
        part == 0 ? naming.ones_of(rank, layout.ranks()) : std::span<const std::string>();
    for (const std::string& one : ones) {
      entries[one] = {{"dtype", "F32"}, {"shape", Json::array()}, {"data_offsets", {end, end + size_of(DType::f32)}}};
      end += size_of(DType::f32);
    }
    for (const std::size_t index : parts[part]) {
      const BufferLabel& label = held[index].row->label;
      if (entries.contains(label.name))
        fail("a safetensors file cannot hold a tensor named {}, or two of them", label.name);
      const Interval bytes{end, end + held[index].bytes()};
      entries[label.name] = {{"dtype", to_string(label.dtype)},
                             {"shape", held[index].shard->shape},
                             {"data_offsets", {bytes.begin, bytes.end}}};
      weight_map[label.name] = name;
      starts_[index] = {part, bytes.begin};
      end = bytes.end;
    }
    total += end;

    const std::string& header = headers_.emplace_back(encode_header(entries));
    for (const std::size_t index : parts[part]) starts_[index].offset += std::ssize(header);
    files_.emplace_back(folder / name).reserve(std::ssize(header) + end);
    const std::vector<float> values(ones.size(), 1);
    files_.back().write(std::ssize(header), std::as_bytes(std::span(values)));
  }
  if (!naming.is_engine && parts.size() > 1) {
    const Json index{{"metadata", {{"total_size", total}}}, {"weight_map", std::move(weight_map)}};
    write_file(folder / "model.safetensors.index.json", index.dump(2) + '\n');
  }
}

void RankWriter::write(std::size_t buffer, std::int64_t offset, std::span<const std::byte> bytes) {
  const Position at{starts_[buffer].file, starts_[buffer].offset + offset};
  if (at.file == pending_at_.file && at.offset == pending_at_.offset + std::ssize(pending_) &&
      bytes.data() == pending_.data() + pending_.size()) {
    pending_ = {pending_.data(), pending_.size() + bytes.size()};
    return;
  }
  flush();
  pending_at_ = at;
  pending_ = bytes;
}

void RankWriter::flush() { files_[pending_at_.file].write(pending_at_.offset, std::exchange(pending_, {})); }

void RankWriter::close() {
  flush();
  for (std::size_t part = 0; part < files_.size(); ++part) {
    files_[part].write(0, std::as_bytes(std::span(headers_[part])));
    files_[part].close();
  }
}

}  // namespace reshard::checkpoints
