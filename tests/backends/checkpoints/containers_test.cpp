// Handmade safetensors files, zip archives, pickles and DCP metadata: their flaws, their limits, and great sizes.

#include <fstream>

#include <fmt/core.h>

#include "api/stored_model.h"
#include "backends/checkpoints/torch/pickle.h"
#include "support/catch.h"
#include "support/scratch.h"
#include "tests/backends/checkpoints/logical.h"
#include "tests/backends/checkpoints/torch_writer.h"

namespace reshard::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

constexpr std::int64_t k5GiB = std::int64_t{5} << 30;

/// A checkpoint of an unknown architecture, in the making.
struct Handmade : Scratch {
  Handmade() { write_bytes(path() / "config.json", "{}"); }

  [[nodiscard]] fs::path bin() const { return path() / "pytorch_model.bin"; }
  [[nodiscard]] std::string refusal() const { return test::refusal(path()); }

  void save_bin(const std::string& value, const Record& storage = {"data/0", "abcdef"}) const {
    fs::remove(bin());
    append_zip(bin(), {storage, {"data.pkl", py::pickle(value)}});
  }

  [[nodiscard]] std::string refusal_of(const std::string& value) const {
    save_bin(value);
    return refusal();
  }

  /// The last four bytes of a rank's last buffer, which must have `bytes`.
  [[nodiscard]] std::string tail(int rank, std::int64_t bytes) const {
    const StoredModel model(path());
    const std::vector<Buffer> buffers = model.layout().buffers(rank);
    REQUIRE(buffers.back().bytes() == bytes);
    std::string found(4, '\0');
    model.checkpoint().source(rank)->read(buffers.size() - 1, bytes - 4, std::as_writable_bytes(std::span(found)));
    return found;
  }
};

/// Makes a distributed checkpoint of vectors of bytes, a chunk at a time.
class DcpWriter {
 public:
  explicit DcpWriter(const Handmade& folder) : folder_(folder) {}

  void add(const std::string& key, std::int64_t size, std::int64_t offset, const Record& storage,
           const std::string& file = "__0_0.distcp", const py::Entries& more = {}) {
    const std::int64_t count = storage.hole + std::ssize(storage.bytes);
    const Interval bytes = append_zip(folder_ / file, {{"data.pkl", py::pickle(py::tensor({count}, {1}))}, storage});
    entries_[key].first = size;
    entries_[key].second.push_back(py::dict({{"offsets", py::integers({offset})}, {"sizes", py::integers({count})}}));
    py::Entries where{
        {"relative_path", py::text(file)}, {"offset", py::integer(bytes.begin)}, {"length", py::integer(bytes.size())}};
    where.insert(where.end(), more.begin(), more.end());
    places_ += py::dict({{"fqn", py::text(key)}, {"offset", py::integers({offset})}}) + py::dict(where) + 's';

    py::Entries tensors;
    for (const auto& [name, entry] : entries_) {
      tensors.emplace_back(name, py::dict({{"properties", py::object("x.P", {{"dtype", py::global("torch.uint8")}})},
                                           {"size", py::integers({entry.first})},
                                           {"chunks", py::tuple(entry.second)}}));
    }
    write_bytes(folder_ / ".metadata",
                py::pickle(py::dict({{"state_dict_metadata", py::dict(tensors)}, {"storage_data", places_}})));
  }

 private:
  const Handmade& folder_;
  std::map<std::string, std::pair<std::int64_t, py::Items>> entries_;
  std::string places_ = "}";
};

std::string repeated(const std::string& text, std::size_t count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST_CASE("a malformed safetensors header is refused with its tensor") {
  const Handmade handmade;
  const auto with = [&](const std::string& header) {
    write_bytes(handmade / "model.safetensors", little_endian(header.size(), 8) + header + "abcd");
    std::string message = handmade.refusal();
    CHECK_THAT(message, mentions("model.safetensors"));
    return message;
  };
  const auto entry = [](std::string_view name, std::string_view shape, std::string_view offsets) {
    return fmt::format(R"("{}": {{"dtype": "U8", "shape": {}, "data_offsets": {}}})", name, shape, offsets);
  };
  const std::string first = "{" + entry("a", "[2]", "[0, 2]");
  CHECK_THAT(with(first + "}"), mentions("has 2 bytes after its last tensor"));
  CHECK_THAT(with(first + "," + entry("b", "[1]", "[3, 4]") + "}"), mentions("b starts at byte 3 of the data"));
  CHECK_THAT(with(first + "," + entry("b", "[3]", "[1, 4]") + "}"), mentions("b starts at byte 1 of the data"));
  CHECK_THAT(with("{" + entry("a", "[3]", "[0, 4]") + "}"), mentions("a: [3] of U8 takes 3 bytes"));
  CHECK_THAT(with("{" + entry("a", "[-2, -2]", "[0, 4]") + "}"), mentions("a: the shape [-2, -2] is negative"));
  CHECK_THAT(with("{" + entry("a", "[4294967296, 4294967296]", "[0, 0]") + "}"), mentions("too large"));
  CHECK_THAT(with("{" + entry("a", "[" + repeated("1,", 16) + "4]", "[0, 4]") + "}"), mentions("has 17 axes"));
  CHECK_THAT(with(R"({"a": {"dtype": "F4", "shape": [8]}})"), mentions("a: 'F4' is not an element type"));
  CHECK_THAT(with("[]"), mentions("not a JSON object"));
  CHECK_THAT(with(std::string(65, '[')), mentions("nested more than 64 levels"));

  write_bytes(handmade / "model.safetensors", little_endian(100'000'001, 8));
  fs::resize_file(handmade / "model.safetensors", 200'000'000);
  CHECK_THAT(handmade.refusal(), mentions("its header would have 100000001 bytes, and the limit is 100000000"));
}

TEST_CASE("a name of a million wrappers takes no longer than reading it") {
  const Handmade handmade;
  const Whole whole{"U8", {1}, "a"};
  save_wholes(handmade.path(), {{repeated("_orig_mod.module.", 500'000) + "w", whole}});
  CHECK(differences(assemble(handmade.path()), {{"w", whole}}) == kSame);
}

TEST_CASE("a view must lie within its storage") {
  const Handmade handmade;
  const auto with = [&](const std::string& tensor) { return handmade.refusal_of(py::dict({{"w", tensor}})); };
  handmade.save_bin(py::dict({{"w", py::tensor({2, 2}, {1, 3}, 1)}}));
  CHECK(assemble(handmade.path()).at("w").bytes == "becf");
  CHECK_THAT(with(py::tensor({2, 2}, {1, 3}, 2)),
             mentions("pytorch_model.bin: w: the tensor takes 5 elements from number 2 on, but its storage has 6"));
  CHECK_THAT(with(py::tensor({2}, {1}, -1)), mentions("from number -1 on"));
  CHECK_THAT(with(py::tensor({2}, {-1}, 3)), mentions("the strides [-1] are negative"));
  CHECK_THAT(with(py::tensor({3}, {std::int64_t{1} << 62})), mentions("too large"));
  CHECK_THAT(with(py::tensor({2, 3}, {1})), mentions("do not go with the shape [2, 3]"));
  CHECK_THAT(with(py::tensor({k5GiB}, {0})), mentions("repeats 1 stored elements to make 5368709120"));
}

TEST_CASE("a pickle is data: what it would call is only named") {
  const Handmade handmade;
  const fs::path witness = handmade / "witness";
  CHECK_THAT(handmade.refusal_of(py::dict({{"w", py::call("os.mkdir", {py::text(witness.string())})}})),
             mentions("pytorch_model.bin: w: expected a tensor, not an object (os.mkdir)"));
  CHECK_FALSE(fs::exists(witness));
}

TEST_CASE("a state dict must hold tensors under names of their own") {
  const Handmade handmade;
  const std::string tensor = py::tensor({6}, {1});
  CHECK_THAT(handmade.refusal_of(py::dict({})), mentions("holds no tensors"));
  CHECK_THAT(handmade.refusal_of(tensor), mentions("expected a dict"));
  CHECK_THAT(handmade.refusal_of(py::dict({{"w", tensor}, {"w", tensor}})), mentions("two entries named w"));
  CHECK_THAT(handmade.refusal_of(py::dict({{"\xff", tensor}})), mentions("cannot be the name of a tensor"));
  CHECK_THAT(handmade.refusal_of(py::dict({{"__metadata__", tensor}})), mentions("cannot be the name of a tensor"));
  CHECK_THAT(handmade.refusal_of(py::dict({{"_flat_param", tensor}})), mentions("LOCAL_STATE_DICT"));
}

TEST_CASE("a damaged pickle is refused") {
  const Handmade handmade;
  const auto with = [&](const std::string& opcodes) {
    std::string message = handmade.refusal_of(opcodes);
    CHECK_THAT(message, mentions("pytorch_model.bin: "));
    return message;
  };
  CHECK_THAT(with(""), mentions("an opcode lacks its operands"));
  CHECK_THAT(with("N(\x85"), mentions("an opcode lacks its operands"));
  CHECK_THAT(with("t"), mentions("an opcode lacks its mark"));
  CHECK_THAT(with("h\x07"), mentions("used before it is defined"));
  CHECK_THAT(with("Nr\xff\xff\xff\x7f"), mentions("the memo's numbers skip ahead"));
  CHECK_THAT(with("}(Nu"), mentions("items do not fit their container"));
  CHECK_THAT(with("NNb"), mentions("not an object"));
  CHECK_THAT(with("i"), mentions("the opcode 0x69"));
  CHECK_THAT(with("\x8e" + std::string(8, '\xff')), mentions("cut short or damaged"));
}

TEST_CASE("a pickle past a limit is refused") {
  const Handmade handmade;
  CHECK_THAT(handmade.refusal_of(std::string(checkpoints::kMaxPickleDepth + 1, '(')),
             mentions("nested more than 1024 levels"));
  CHECK_THAT(handmade.refusal_of(std::string(checkpoints::kMaxPickleStack + 1, 'N')),
             mentions("limit of 1048576 values"));

  // One long list, which the memo lets every tensor use as its shape.
  py::Entries entries{{"first", py::integers(Shape(20'000, 1)) + "q\0"s}};
  const std::string storage = py::tuple({"N", py::global("torch.ByteStorage")}) + 'Q';
  const std::string tensor = py::call("torch._utils._rebuild_tensor_v2", {storage, "N", "h\0"s, "h\0"s});
  for (int number = 0; number < 1000; ++number) entries.emplace_back(std::to_string(number), tensor);
  handmade.save_bin(py::dict(entries));
  CHECK_THAT(refusal(handmade.path(), {.exclude = {"first", "?", "??", "[0-8]??"}}),
             mentions("uses its values over again"));

  fs::remove(handmade.bin());
  append_zip(handmade.bin(), {{"data.pkl", ".", checkpoints::kMaxPickleBytes}});
  CHECK_THAT(handmade.refusal(), mentions("the pickle has 1073741825 bytes, and the limit is 1073741824"));
}

TEST_CASE("deep and cyclic values beside the weights do no harm") {
  const Handmade handmade;
  const std::string cycle = "]q\0h\0a"s;
  const std::string deep = 'N' + std::string(200'000, '\x85');
  handmade.save_bin(py::dict({{"a._extra_state", cycle}, {"b._extra_state", deep}, {"w", py::tensor({6}, {1})}}));
  CHECK(assemble(handmade.path()).at("w").bytes == "abcdef");
}

TEST_CASE("a zip archive that torch.save would not write is refused") {
  const Handmade handmade;
  const std::string state = py::dict({{"w", py::tensor({6}, {1})}});
  const auto beside = [&](const Record& record) {
    handmade.save_bin(state, record);
    return handmade.refusal();
  };
  CHECK_THAT(beside({"data/1", "abcdef"}), mentions("pytorch_model.bin: w: the zip archive has no record data/0"));
  CHECK_THAT(beside({"data.pkl", ""}), mentions("two records named data.pkl"));
  CHECK_THAT(beside({"byteorder", "big"}), mentions("not little-endian"));
  CHECK_THAT(beside({"constants.pkl", ""}), mentions("a TorchScript program"));

  const auto patched = [&](std::string_view signature, std::size_t offset, const std::string& field) {
    handmade.save_bin(state);
    std::string bytes = read_bytes(handmade.bin());
    write_bytes(handmade.bin(), bytes.replace(bytes.find(signature) + offset, field.size(), field));
    return handmade.refusal();
  };
  CHECK_THAT(patched("PK\x01\x02", 10, "\x08"), mentions("data/0 is compressed"));
  CHECK_THAT(patched("PK\x01\x02", 42, "\x01"), mentions("the header of the zip record data/0 is damaged"));
  CHECK_THAT(patched("PK\x06\x06", 32, "\x03"), mentions("the zip directory is damaged"));
  CHECK_THAT(patched("PK\x06\x06", 32, little_endian((1 << 20) + 1, 8)), mentions("1048577 records, and the limit"));
}

TEST_CASE("DCP's chunks must tile each tensor") {
  const Handmade handmade;
  DcpWriter dcp(handmade);
  dcp.add("weight", 6, 0, {"data/0", "abc"});
  CHECK_THAT(handmade.refusal(), mentions("part of weight is missing") && mentions("[3:6]"));

  SECTION("exactly") {
    dcp.add("weight", 6, 3, {"data/0", "def"});
    CHECK(assemble(handmade.path()).at("weight").bytes == "abcdef");
  }
  SECTION("with no overlap") {
    dcp.add("weight", 6, 2, {"data/0", "cdef"});
    CHECK_THAT(handmade.refusal(), mentions("weight is doubly claimed") && mentions("[2:6]"));
  }
  SECTION("once") {
    dcp.add("weight", 6, 0, {"data/0", "abc"});
    CHECK_THAT(handmade.refusal(), mentions(".metadata: weight: the chunk at [0] is stored twice"));
  }
  SECTION("within its bounds") {
    dcp.add("weight", 6, 3, {"data/0", "defg"});
    CHECK_THAT(handmade.refusal(), mentions(".metadata: weight: a part of [4] at [3] does not lie within [6]"));
  }
  SECTION("uncompressed") {
    dcp.add("weight", 6, 3, {"data/0", "def"}, "__0_0.distcp",
            {{"transform_descriptors", py::tuple({py::text("zstd")})}});
    CHECK_THAT(handmade.refusal(), mentions(".metadata: weight: it is compressed or encoded with zstd"));
  }
}

TEST_CASE("an optimizer's chunks are not read") {
  const Handmade handmade;
  DcpWriter dcp(handmade);
  dcp.add("weight", 3, 0, {"data/0", "abc"});
  dcp.add(GENERATE("optimizer.state.exp_avg.weight", "chained_0.optimizer.weight"), 3, 0, {"data/0", "xyz"}, "gone");
  fs::remove(handmade / "gone");
  CHECK(differences(assemble(handmade.path()), {{"weight", {"U8", {3}, "abc"}}}) == kSame);
}

TEST_CASE("tensors and offsets may exceed 4 GiB") {
  const Handmade handmade;
  const Record huge{"data/0", "tail", k5GiB - 4};

  SECTION("in safetensors") {
    const std::string header =
        fmt::format(R"({{"w": {{"dtype": "U8", "shape": [{0}], "data_offsets": [0, {0}]}}}})", k5GiB);
    const fs::path path = handmade / "model.safetensors";
    write_bytes(path, little_endian(header.size(), 8) + header);
    fs::resize_file(path, fs::file_size(path) + huge.hole);
    std::ofstream(path, std::ios::app) << huge.bytes;
    CHECK(handmade.tail(0, k5GiB) == "tail");
  }
  SECTION("in a zip record's size, its place, or both") {
    const std::int64_t before = GENERATE(as<std::int64_t>(), 0, k5GiB);
    append_zip(handmade.bin(),
               {{"data/1", "", before}, huge, {"data.pkl", py::pickle(py::dict({{"w", py::tensor({k5GiB}, {1})}}))}});
    CHECK(handmade.tail(0, k5GiB) == "tail");
  }
  SECTION("in a view's offset") {
    handmade.save_bin(py::dict({{"w", py::tensor({4}, {1}, huge.hole)}}), huge);
    CHECK(handmade.tail(0, 4) == "tail");
  }
  SECTION("in DCP") {
    DcpWriter dcp(handmade);
    dcp.add("weight", k5GiB + 4, 0, huge);
    dcp.add("weight", k5GiB + 4, k5GiB, {"data/0", "last"});
    CHECK(handmade.tail(0, 4) == "last");
  }
}

}  // namespace
}  // namespace reshard::test
