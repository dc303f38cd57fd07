// This finds where the tensors lie in a file that torch.save wrote.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/checkpoints/torch/pickle.h"
#include "backends/checkpoints/torch/zip.h"

namespace reshard::checkpoints {

/// A strided tensor in a file.
struct StoredTensor {
  DType dtype = DType::f32;
  Shape shape;
  Strides strides;
  Place place;  ///< Of its first element.

  /// A buffer of its memory. The pieces' offsets count from its first element.
  [[nodiscard]] StoredBuffer as_buffer(std::string name, std::vector<Piece> pieces) const;
  /// The same, for a tensor that is just `box` of `tensor`. Throws InputError if it has another shape.
  [[nodiscard]] StoredBuffer holding(const Tensor& tensor, const Box& box) const;
};

/// What one call of torch.save wrote: a pickle, and the storages of the tensors in it.
/// Every error is an InputError; the caller adds the file's name.
class Archive {
 public:
  /// The archive that fills `bytes` of `file`.
  Archive(std::shared_ptr<const InputFile> file, Interval bytes);
  explicit Archive(const std::shared_ptr<const InputFile>& file) : Archive(file, {0, file->size()}) {}

  [[nodiscard]] const std::shared_ptr<const InputFile>& file() const { return file_; }
  [[nodiscard]] Value root() const { return pickle_.root(); }

  /// Where the plain tensor or parameter `value` lies.
  [[nodiscard]] StoredTensor tensor(Value value) const;

 private:
  std::shared_ptr<const InputFile> file_;
  Zip zip_;
  Pickle pickle_;
};

/// Runs `read` on the archive that is the file `path`, and puts the file's name in front of any InputError.
template <class Read>
auto read_archive(const std::filesystem::path& path, Read read) {
  const auto file = std::make_shared<const InputFile>(path);
  return within(path.string(), [&] { return read(Archive(file)); });
}

/// The class of a tensor subclass, such as "torch.distributed.tensor.DTensor"; otherwise empty.
[[nodiscard]] std::string_view subclass_of(Value value);

/// Reads a global such as `torch.bfloat16`.
[[nodiscard]] DType dtype_named(Value global);

/// Whether a key names a module's own notes, such as TransformerEngine's history of FP8 scales.
[[nodiscard]] inline bool is_extra_state(std::string_view key) {
  return key.find("_extra_state") != std::string_view::npos;
}

/// A state dict's entries, less those that hold no weights: None, and extra state.
[[nodiscard]] std::vector<std::pair<std::string, Value>> weights_in(Value state_dict);

/// Reads the tensors of a state dict that torch.save wrote: all of a plain tensor, and the saving rank's own part
/// of a DTensor or a ShardedTensor. Throws InputError, naming the file and the tensor.
[[nodiscard]] std::vector<StoredBuffer> read_state_dict(const std::filesystem::path& path);

}  // namespace reshard::checkpoints
