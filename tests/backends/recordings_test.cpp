// Our layouts against what the real frameworks hold. tests/data/README.md describes the recordings.

#include <algorithm>

#include <reshard/checkpoint.h>

#include "interface/support/json.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/loaded.h"
#include "support/models.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

Names recordings() {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(data("recorded"))) {
    if (const std::string name = entry.path().filename(); name != "casts.json") names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

/// In the form of a recording's "ranks".
Json record(Loaded& loaded) {
  Json ranks = Json::array();
  for (Shards& shards : loaded.ranks()) {
    Json& rank = ranks.emplace_back(Json::object());
    for (std::size_t index = 0; index < shards.buffers().size(); ++index) {
      const Buffer& buffer = shards.buffers()[index];
      REQUIRE_FALSE(rank.contains(buffer.name));
      rank[buffer.name] = {to_string(buffer.dtype), buffer.shape, hash_of(shards.memory(index))};
    }
  }
  return ranks;
}

TEST_CASE("every rank holds the bytes that the real framework gives it, and they lead back to the checkpoint") {
  const std::string name = GENERATE(from_range(recordings()));
  INFO(name);
  const Json recording = Json::parse(read_bytes(data("recorded/" + name)));
  const std::string model = recording.at("model");
  Loaded sharded(model, layout_of(recording.at("spec"), config_of(model)));
  CHECK(Json::diff(record(sharded), recording.at("ranks")).dump() == "[]");

  const Layout hf = open_checkpoint(model_folder(model)).front()->layout();
  Loaded original(model, hf);
  Loaded joined(sharded, hf);
  CHECK(Json::diff(record(joined), record(original)).dump() == "[]");
}

}  // namespace
}  // namespace reshard::test
