#include <reshard/checkpoint.h>

#include "api/stored_model.h"
#include "interface/support/fail.h"

namespace reshard {

std::vector<std::unique_ptr<ShardSource>> open_checkpoint(const std::filesystem::path& folder) try {
  return StoredModel(folder).sources();
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
