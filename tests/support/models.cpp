#include "support/models.h"

#include <cstring>

#include "support/scratch.h"

namespace reshard::test {

std::filesystem::path model_folder(const std::string& model) {
  const std::filesystem::path usual = data("models/" + model);
  return std::filesystem::exists(usual) ? usual : data("checkpoints/" + model + "--safetensors");
}

void add_to_bf16(void* element, float addend) {
  float value = 0;
  char* const high_half = reinterpret_cast<char*>(&value) + 2;
  std::memcpy(high_half, element, 2);
  value += addend;
  std::memcpy(element, high_half, 2);
}

}  // namespace reshard::test
