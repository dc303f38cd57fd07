// Files that change while they are open, and records whose CRCs show that they have changed since they were saved.

#include <fstream>
#include <future>
#include <thread>

#include <reshard/checkpoint.h>
#include <reshard/connection.h>
#include <reshard/memory.h>

#include "api/stored_model.h"
#include "interface/support/checksums.h"
#include "support/catch.h"
#include "support/random.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

namespace fs = std::filesystem;

std::uint32_t crc_bit_by_bit(std::span<const std::byte> bytes) {
  std::uint32_t crc = ~0U;
  for (const std::byte byte : bytes) {
    crc ^= std::to_integer<std::uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc & 1) != 0 ? crc >> 1 ^ 0xedb88320 : crc >> 1;
  }
  return ~crc;
}

TEST_CASE("a CRC is checked from reads that overlap, in any order and on several threads") {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    std::vector<std::byte> file(random.between(300, 20000));
    for (std::byte& byte : file) byte = static_cast<std::byte>(random.bits());
    const Interval record{random.between(1, 100), std::ssize(file) - random.between(1, 100)};
    const auto bytes_of = [&](Interval some) { return std::span(file).subspan(some.begin, some.size()); };
    Checksums checksums;
    checksums.expect({record.end, std::ssize(file)}, 1);  // It is never read.
    for (int tensors = random.between(1, 2); tensors > 0; --tensors)
      checksums.expect(record, crc_bit_by_bit(bytes_of(record)));
    const bool is_damaged = random.one_in(2);
    if (is_damaged) file[random.between(record.begin, record.end - 1)] ^= std::byte{1} << random.between(0, 7);

    std::vector<std::future<void>> readers;
    for (int left = random.between(1, 8); left > 0; --left) {
      const std::int64_t begin = random.between(record.begin, record.end - 1);
      const Interval some{begin, random.between(begin + 1, std::min(begin + 5000, std::ssize(file)))};
      readers.push_back(std::async(std::launch::async, [&, some] { checksums.add(some.begin, bytes_of(some)); }));
    }
    for (std::future<void>& reader : readers) reader.get();
    for (const Interval gap : checksums.gaps()) checksums.add(gap.begin, bytes_of(gap));
    CHECK(checksums.gaps().empty());
    CHECK(checksums.damaged() == (is_damaged ? std::optional(record) : std::nullopt));
  }
}

TEST_CASE("a file that changes after it was opened fails the update, and no sink commits") {
  const auto [name, file] =
      GENERATE(table<std::string, std::string>({{"gpt2--safetensors", "model.safetensors"},
                                                {"mixtral--fsdp2-s3", "model_world_size_3_rank_2.pt"},
                                                {"mixtral--dcp-s3", "__1_0.distcp"},
                                                {"mixtral--vllm-tp2", "model-rank-1-part-0.safetensors"}}));
  const std::string change =
      GENERATE("none", "written", "backdated", "cut", "rewritten", "replaced", "removed", "relinked");
  CAPTURE(name, change);
  const Scratch scratch;
  const fs::path folder = scratch.copy("checkpoints/" + name);
  const fs::path path = folder / file;
  fs::copy_file(path, scratch / "copy");
  if (change == "relinked") {
    fs::rename(path, scratch / "blob");
    fs::create_symlink(scratch / "blob", path);
  }
  const std::vector<std::unique_ptr<ShardSource>> sources = open_checkpoint(folder);
  const Layout target = StoredModel(folder).target_layout(LayoutSpec("hf"), std::nullopt);
  std::vector<std::vector<std::byte>> weights;
  for (const Buffer& buffer : target.buffers(0)) weights.emplace_back(buffer.bytes());
  MemorySink sink(target, 0, {weights.begin(), weights.end()});
  Connection connection(ProcessGroup::alone(), pointers_to(sources), {&sink}, {.threads = 1});

  // A file's times move in ticks of up to 10 ms.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  const fs::file_time_type modified = fs::last_write_time(path);
  if (change == "written" || change == "backdated") {
    std::fstream(path, std::ios::in | std::ios::out).seekp(static_cast<std::streamoff>(fs::file_size(path) / 2))
        << "xyz";
  }
  if (change == "backdated") fs::last_write_time(path, modified);
  if (change == "cut") fs::resize_file(path, 100);
  if (change == "rewritten") std::ofstream(path) << read_bytes(scratch / "copy");
  if (change == "replaced") fs::rename(scratch / "copy", path);
  if (change == "removed" || change == "relinked") fs::remove(path);
  if (change == "relinked") fs::create_symlink(scratch / "copy", path);

  const std::string failure = message_of<SystemError>([&] { return connection.update(1); });
  CHECK(sink.version().has_value() == (change == "none"));
  if (change != "none") CHECK_THAT(failure, mentions(file) && mentions("while it was being read"));
}

}  // namespace
}  // namespace reshard::test
