#include "backends/checkpoints/torch/zip.h"

namespace reshard::checkpoints {
namespace {

constexpr std::string_view kLocalHeader = "PK\x03\x04";
constexpr std::string_view kDirectoryEntry = "PK\x01\x02";
constexpr std::string_view kEnd = "PK\x05\x06";
constexpr std::string_view kZip64End = "PK\x06\x06";
constexpr std::string_view kZip64Locator = "PK\x06\x07";
constexpr std::int64_t kEndBytes = 22;
constexpr std::int64_t kZip64LocatorBytes = 20;
constexpr std::uint64_t kZip64Field = 1;
constexpr std::uint64_t kSeeZip64 = 0xffff'ffff;
// All the headers at either end of an archive of one tensor fit in one read.
constexpr std::int64_t kHeadersBytes = 1024;

}  // namespace

Zip::Zip(const InputFile& file, Interval bytes)
    : file_(&file), start_(bytes.begin), cursor_(file, bytes, kHeadersBytes) {
  const std::string_view start = cursor_.take(kLocalHeader.size());
  if (start.starts_with('\x80')) {
    fail("it is a bare pickle, as torch.save wrote before PyTorch 1.6; load it and save it again as a zip archive");
  }
  if (start != kLocalHeader) fail("it does not start like the zip archive that torch.save writes");

  const std::uint64_t count = find_directory();
  const std::int64_t first = cursor_.position();
  if (count > kMaxZipRecords) fail("the zip archive has {} records, and the limit is {}", count, kMaxZipRecords);
  for (std::uint64_t index = 0; index < count; ++index) {
    read_record();
    if (static_cast<std::uint64_t>(cursor_.position() - first) > kMaxZipDirectoryBytes) {
      fail("the zip directory exceeds the limit of {} bytes", kMaxZipDirectoryBytes);
    }
  }
}

std::uint64_t Zip::find_directory() {
  const std::int64_t tail = std::max<std::int64_t>(cursor_.size() - kHeadersBytes, 0);
  cursor_.seek(tail);
  cursor_.take(1);  // Brings the directory of a small archive in with its end.

  const std::int64_t end = std::max<std::int64_t>(cursor_.size() - kEndBytes, 0);
  cursor_.seek(end);
  if (cursor_.take(kEnd.size()) != kEnd) fail("it is cut short or damaged: the zip archive has no end record");
  cursor_.skip(6);
  std::uint64_t count = cursor_.number(2);
  cursor_.skip(4);
  std::uint64_t directory = cursor_.number(4);

  cursor_.seek(std::max<std::int64_t>(end - kZip64LocatorBytes, 0));
  if (cursor_.take(kZip64Locator.size()) == kZip64Locator) {
    cursor_.skip(4);
    cursor_.seek(cursor_.number(8));
    if (cursor_.take(kZip64End.size()) != kZip64End) fail("the zip64 end record is damaged");
    cursor_.skip(28);
    count = cursor_.number(8);
    cursor_.skip(8);
    directory = cursor_.number(8);
  }
  cursor_.seek(directory);
  return count;
}

void Zip::read_record() {
  if (cursor_.take(kDirectoryEntry.size()) != kDirectoryEntry) fail("the zip directory is damaged");
  Record record;
  cursor_.skip(4);
  const bool encrypted = (cursor_.number(2) & 1) != 0;
  record.stored = cursor_.number(2) == 0 && !encrypted;
  cursor_.skip(4);
  record.crc = static_cast<std::uint32_t>(cursor_.number(4));
  std::uint64_t packed_size = cursor_.number(4);
  record.size = cursor_.number(4);
  const std::uint64_t name_bytes = cursor_.number(2);
  const std::uint64_t extra_bytes = cursor_.number(2);
  const std::uint64_t comment_bytes = cursor_.number(2);
  cursor_.skip(8);
  record.header = cursor_.number(4);
  const std::string_view path = cursor_.take(name_bytes);
  std::string name(path.substr(path.find('/') + 1));

  const std::uint64_t extra_end = cursor_.position() + extra_bytes;
  for (std::uint64_t field = cursor_.position(); field + 4 <= extra_end;) {
    cursor_.seek(field);
    const std::uint64_t id = cursor_.number(2);
    field += 4 + cursor_.number(2);
    // The field holds only the values that did not fit, in this order.
    for (std::uint64_t* value : {&record.size, &packed_size, &record.header}) {
      if (id == kZip64Field && *value == kSeeZip64) *value = cursor_.number(8);
    }
  }
  cursor_.seek(extra_end + comment_bytes);

  if (record.stored && packed_size != record.size) fail("the zip record {} has two sizes", name);
  if (!records_.try_emplace(name, record).second) fail("the zip archive has two records named {}", name);
}

Interval Zip::locate(const std::string& name, CheckCrc when) const {
  const auto found = records_.find(name);
  if (found == records_.end()) fail("the zip archive has no record {}", name);
  const Record& record = found->second;
  if (!record.stored) fail("the zip record {} is compressed or encrypted; torch.save writes neither", name);

  cursor_.seek(record.header);
  if (cursor_.take(kLocalHeader.size()) != kLocalHeader) fail("the header of the zip record {} is damaged", name);
  cursor_.skip(22);
  // These lengths differ from the directory's: the extra field here pads the data to its alignment.
  const std::uint64_t name_bytes = cursor_.number(2);
  cursor_.skip(name_bytes + cursor_.number(2));
  const std::int64_t begin = cursor_.position();
  cursor_.skip(record.size);
  const Interval bytes{start_ + begin, start_ + cursor_.position()};
  if (record.crc == 0) return bytes;
  when == CheckCrc::now ? file_->require_crc(bytes, record.crc) : file_->expect_crc(bytes, record.crc);
  return bytes;
}

bool is_zip_file(const std::filesystem::path& path) try {
  return InputFile(path).read(0, 4) == kLocalHeader;
} catch (const InputError&) {
  return false;
}

}  // namespace reshard::checkpoints
