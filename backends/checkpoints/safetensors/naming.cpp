#include "backends/checkpoints/safetensors/naming.h"

#include <fmt/format.h>

namespace reshard::checkpoints {

std::filesystem::path Naming::engine_file(int rank, int ranks, std::size_t part) const {
  const int in_a_folder = ranks / dp / pp;
  std::filesystem::path path;
  if (dp > 1) path /= fmt::format("dp-{}", rank / in_a_folder / pp);
  if (pp > 1) path /= fmt::format("pp-{}", rank / in_a_folder % pp);
  return path / fmt::format("model-rank-{}-part-{}.safetensors", rank % in_a_folder, part);
}

std::span<const std::string> Naming::ones_of(int rank, int ranks) const {
  if (ones.empty()) return {};
  return ones[rank / (ranks / dp / pp) % pp];
}

}  // namespace reshard::checkpoints
