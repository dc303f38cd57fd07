#include "support/layouts.h"

#include "interface/support/json.h"
#include "support/models.h"
#include "support/scratch.h"

namespace reshard::test {

Buffer all_of(const Tensor& tensor, DType dtype, Delivery delivery) {
  Buffer buffer = Buffer::holding(tensor, whole(tensor.shape), dtype);
  buffer.delivery = delivery;
  return buffer;
}

Buffer rows_of(const Tensor& tensor, Interval rows, DType dtype) {
  Box box = whole(tensor.shape);
  box.front() = rows;
  return Buffer::holding(tensor, box, dtype);
}

std::string config_of(const std::string& model, const std::string& changes) {
  Json config = Json::parse(read_bytes(model_folder(model) / "config.json"));
  config.merge_patch(Json::parse(changes));
  return config.dump(2);
}

Layout layout_of(const std::string& spec, const std::string& config, const SpecOptions& options) {
  const Scratch scratch;
  write_bytes(scratch / "config.json", config);
  return make_layout(spec, scratch.path(), options);
}

Buffer buffer_of(const Layout& layout, int rank, const std::string& name) {
  for (Buffer& buffer : layout.buffers(rank)) {
    if (buffer.name == name) return std::move(buffer);
  }
  fail<std::out_of_range>("rank {} has no buffer {}", rank, name);
}

}  // namespace reshard::test
