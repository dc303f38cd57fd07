#include "interface/support/file.h"

#include <algorithm>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interface/support/fail.h"

namespace reshard {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kLfsPointerStart = "version https://git-lfs";
constexpr std::int64_t kMaxLfsPointerBytes = 1024;
constexpr std::size_t kMinWritebackBytes = std::size_t{256} << 10;
constexpr std::int64_t kCheckStepBytes = std::int64_t{256} << 10;

std::filesystem::path made_absolute(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::absolute(path, ignored);
}

/// It opens the file, since NFS may answer stat() from a cache. The time of the last change of status is what no
/// program can set back.
std::array<std::int64_t, 5> marks_of(const std::filesystem::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if ((file ? ::fstat(file.get(), &status) : ::stat(path.c_str(), &status)) != 0) return {};
  return {static_cast<std::int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec, status.st_ctim.tv_sec,
          status.st_ctim.tv_nsec};
}

}  // namespace

FileStamp::FileStamp(std::filesystem::path path)
    : path_(std::move(path)), absolute_(made_absolute(path_)), marks_(marks_of(absolute_)) {}

void FileStamp::require_unchanged() const {
  if (marks_of(absolute_) == marks_) return;
  fail<SystemError>("{} was changed, replaced or removed while it was being read; try again once nothing writes to it",
                    path_.string());
}

// O_NONBLOCK keeps a named pipe from stalling the open.
InputFile::InputFile(std::filesystem::path path)
    : stamp_(std::move(path)), descriptor_(::open(stamp_.path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  const std::string& name = stamp_.path().native();
  struct stat status {};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) fail_with_errno<InputError>("cannot open {}", name);
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", name);
  size_ = status.st_size;
  // Only a hint: read further ahead.
  ::posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
  if (size_ <= kMaxLfsPointerBytes && read(0, size_).starts_with(kLfsPointerStart)) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", name);
  }
}

void InputFile::require(std::int64_t offset, std::int64_t bytes) const {
  if (offset < 0 || bytes < 0 || offset > size_ || bytes > size_ - offset) {
    fail("{} is cut short or damaged: it has {} bytes, but should have {} from byte {} on", path().string(), size_,
         bytes, offset);
  }
}

void InputFile::fill(std::int64_t offset, std::span<std::byte> into) const {
  require(offset, std::ssize(into));
  while (!into.empty()) {
    const ssize_t count = ::pread(descriptor_.get(), into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("cannot read {}", path().string());
    if (count == 0) {
      fail<SystemError>("{} shrank while it was being read; try again once nothing writes to it", path().string());
    }
    into = into.subspan(count);
    offset += count;
  }
}

void InputFile::read(std::int64_t offset, std::span<std::byte> into) const {
  fill(offset, into);
  checksums_.add(offset, into);
  require_intact(checksums_);
}

std::string InputFile::read(std::int64_t offset, std::int64_t bytes) const {
  require(offset, bytes);
  std::string text(bytes, '\0');
  fill(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void InputFile::expect_crc(Interval record, std::uint32_t crc) const { checksums_.expect(record, crc); }

void InputFile::require_crc(Interval record, std::uint32_t crc) const {
  Checksums own;
  own.expect(record, crc);
  read_through(record, own);
  require_intact(own);
}

void InputFile::confirm() const {
  for (const Interval gap : checksums_.gaps()) read_through(gap, checksums_);
  require_intact(checksums_);
  stamp_.require_unchanged();
}

void InputFile::read_through(Interval bytes, Checksums& checksums) const {
  for (std::int64_t at = bytes.begin; at < bytes.end; at += kCheckStepBytes) {
    const std::string part = read(at, std::min(kCheckStepBytes, bytes.end - at));
    checksums.add(at, std::as_bytes(std::span(part)));
  }
}

void InputFile::require_intact(Checksums& checksums) const {
  const std::optional<Interval> record = checksums.damaged();
  if (!record) return;
  stamp_.require_unchanged();
  fail(
      "{} is damaged: bytes {} to {} do not have the CRC-32 that was saved with them; copy it again, or use another "
      "save",
      path().string(), record->begin, record->end);
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (!descriptor_) fail_with_errno("cannot create {}", path_.string());
}

void OutputFile::reserve(std::int64_t bytes) {
  if (bytes == 0 || ::fallocate(descriptor_.get(), 0, 0, bytes) == 0) return;
  if (errno != EOPNOTSUPP || ::ftruncate(descriptor_.get(), bytes) != 0) {
    fail_with_errno("cannot make room for {} bytes in {}", bytes, path_.string());
  }
}

void OutputFile::write(std::int64_t offset, std::span<const std::byte> bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        ::pwrite(descriptor_.get(), bytes.data() + done, bytes.size() - done, offset + static_cast<off_t>(done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("cannot write {}", path_.string());
    done += count;
  }
  // Only a hint: close() reports what goes wrong.
  if (bytes.size() >= kMinWritebackBytes) {
    ::sync_file_range(descriptor_.get(), offset, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
  }
}

void OutputFile::close() {
  if (::fdatasync(descriptor_.get()) != 0 || ::close(descriptor_.disown()) != 0) {
    fail_with_errno("cannot write {}", path_.string());
  }
}

std::string read_text(const std::filesystem::path& path, std::int64_t max_bytes) {
  const InputFile file(path);
  if (file.size() > max_bytes) {
    fail("{} has {} bytes, and the limit for such a file is {}", path.string(), file.size(), max_bytes);
  }
  std::string text = file.read(0, file.size());
  file.confirm();
  if (text.find('\0') != std::string::npos) {
    fail("{} is not UTF-8 text: it has zero bytes, as UTF-16 does; save it as UTF-8", path.string());
  }
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  std::size_t kept = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
  return text;
}

void write_file(const std::filesystem::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.close();
}

}  // namespace reshard
