#include <reshard/checkpoint.h>

#include "api/stored_model.h"

namespace reshard {

std::vector<std::unique_ptr<ShardSource>> open_checkpoint(const std::filesystem::path& folder) {
  return StoredModel(folder).sources();
}

}  // namespace reshard
