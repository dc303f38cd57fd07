#include <set>

#include "backends/checkpoints/torch/archive.h"
#include "backends/trainers/fsdp/checkpoint/readers.h"
#include "interface/support/fail.h"

namespace reshard::checkpoints {
namespace {

constexpr std::string_view kRankFile = "model_world_size_#_rank_#.pt";

std::filesystem::path rank_file(const std::filesystem::path& folder, int size, int rank) {
  return folder / fmt::format("model_world_size_{}_rank_{}.pt", size, rank);
}

}  // namespace

bool is_fsdp_rank_file(std::string_view name) { return numbers_in(name, kRankFile).has_value(); }

std::optional<Contents> read_fsdp(const std::filesystem::path& folder, const Config& /*config*/) {
  int size = 0;
  std::set<int> ranks;
  for (const std::string& name : list_folder(folder)) {
    const std::optional<std::vector<int>> numbers = numbers_in(name, kRankFile);
    if (!numbers) continue;
    if (size != 0 && size != numbers->front()) {
      fail("{} mixes the files of two saves, by {} ranks and by {}", folder.string(), size, numbers->front());
    }
    size = numbers->front();
    if (numbers->back() >= size) fail("{} is the file of a rank that cannot exist", (folder / name).string());
    ranks.insert(numbers->back());
  }
  for (int rank = 0; rank < size; ++rank) {
    if (ranks.contains(rank)) continue;
    fail("{} is missing: the folder has the files of {} of the {} ranks", rank_file(folder, size, rank).string(),
         ranks.size(), size);
  }
  return Contents{"fsdp", size, [=](int rank) { return read_state_dict(rank_file(folder, size, rank)); }, true};
}

}  // namespace reshard::checkpoints
