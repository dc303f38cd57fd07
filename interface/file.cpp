#include "interface/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interface/fail.h"

namespace reshard {
namespace {

constexpr std::string_view kLfsPointerStart = "version https://git-lfs";
constexpr std::int64_t kMaxLfsPointerBytes = 1024;
constexpr std::size_t kMinWritebackBytes = std::size_t{256} << 10;

}  // namespace

// O_NONBLOCK keeps a named pipe from stalling the open.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status {};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) {
    fail_with_errno<InputError>("cannot open {}", path_.string());
  }
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path_.string());
  size_ = status.st_size;
  // Only a hint: read further ahead.
  ::posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
  if (size_ <= kMaxLfsPointerBytes && read(0, size_).starts_with(kLfsPointerStart)) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", path_.string());
  }
}

void InputFile::require(std::int64_t offset, std::int64_t bytes) const {
  if (offset < 0 || bytes < 0 || offset > size_ || bytes > size_ - offset) {
    fail("{} is cut short or damaged: it has {} bytes, but should have {} from byte {} on", path_.string(), size_,
         bytes, offset);
  }
}

void InputFile::read(std::int64_t offset, std::span<std::byte> into) const {
  require(offset, std::ssize(into));
  while (!into.empty()) {
    const ssize_t count = ::pread(descriptor_.get(), into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("cannot read {}", path_.string());
    if (count == 0) fail<SystemError>("{} shrank while it was being read", path_.string());
    into = into.subspan(count);
    offset += count;
  }
}

std::string InputFile::read(std::int64_t offset, std::int64_t bytes) const {
  require(offset, bytes);
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string InputFile::read_all(std::int64_t max_bytes) const {
  if (size_ > max_bytes) fail("{} has {} bytes, and the limit for such a file is {}", path_.string(), size_, max_bytes);
  return read(0, size_);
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

void write_file(const std::filesystem::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.close();
}

}  // namespace reshard
