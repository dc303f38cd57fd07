// This reads a pickle as data. Python's own reader would run what the file names, and libraries for C++ either know
// only a few classes, or put no bound on their memory and time.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <reshard/box.h>

#include "interface/support/file.h"

namespace reshard::checkpoints {

// The largest pickles are DCP's metadata, at some 300 bytes and 80 cells for each chunk.
constexpr std::int64_t kMaxPickleBytes = std::int64_t{1} << 30;
constexpr std::size_t kMaxPickleCells = std::size_t{1} << 27;  ///< Of 4 bytes, for all of its values together.
constexpr std::size_t kMaxPickleStack = std::size_t{1} << 20;  ///< Values that wait for their container.
constexpr std::size_t kMaxPickleDepth = 1024;                  ///< Containers that are open at once.
constexpr std::size_t kMaxPickleText = 4096;                   ///< Longer strings are passed over.

/// A Python pickle of protocol 2 to 5, read as data. Nothing is looked up or called: a global is just its name,
/// and an object is the record of how Python would have made it.
///
/// Values may refer to one another in cycles, or many times over. So parsing never recurses, and looking at values
/// is limited to a number of steps in proportion to the pickle's size. Every error is an InputError. Not for several
/// threads.
class Pickle {
 public:
  class Value;

  enum class Kind : std::uint8_t { none, integer, text, tuple, list, dict, global, object, other };

  /// The pickle that starts `bytes` of `file`.
  Pickle(const InputFile& file, Interval bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  [[nodiscard]] Value root() const;

 private:
  class Parser;

  /// An integer below 2^31 if the top bit is set, and otherwise the number of a node.
  using Cell = std::uint32_t;

  struct Node {
    std::uint32_t begin = 0;  ///< In `text_` for text and globals, else in `cells_`.
    std::uint32_t size : 27 = 0;
    std::uint32_t has_room : 1 = 0;  ///< It has cells up to the next power of two.
    Kind kind : 4 = Kind::none;
  };

  static constexpr Cell kSmall = Cell{1} << 31;
  /// An object's cells.
  enum Field : std::uint8_t { kMaker, kArguments, kState, kItems };

  void spend(std::size_t steps) const;

  // Unlike vectors, deques never hold two copies while they grow.
  std::deque<Node> nodes_;
  std::deque<Cell> cells_;
  std::string text_;
  Cell root_ = 0;
  mutable std::int64_t allowance_ = 0;
};

/// A view into a Pickle, which must outlive it. Asking a value for what its kind lacks throws InputError.
class Pickle::Value {
 public:
  /// Booleans are integers, sets are lists and a torch.Size is a tuple. Floats and bytes are `other`.
  [[nodiscard]] Kind kind() const;
  [[nodiscard]] bool is_none() const { return kind() == Kind::none; }
  /// Words for an error, such as "a list" or "an argparse.Namespace object".
  [[nodiscard]] std::string describe() const;

  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::string_view text() const;
  /// A global's name, such as "torch.bfloat16", or that of the class or function that makes an object; else empty.
  [[nodiscard]] std::string_view name() const;

  // Of a tuple or a list.
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] Value operator[](std::size_t index) const;
  [[nodiscard]] std::vector<Value> items() const;
  [[nodiscard]] std::vector<std::int64_t> integers() const;

  /// Of a dict, or an object that was filled like one, such as an OrderedDict.
  [[nodiscard]] std::vector<std::pair<Value, Value>> entries() const;

  /// What an object is made from. A persistent id is an object with no name, and these are the id.
  [[nodiscard]] Value arguments() const;

  /// An object's attribute, or a dict's entry. It may also be looked up in an object's state itself.
  /// A value of None counts as absent.
  [[nodiscard]] std::optional<Value> find(std::string_view key) const;
  [[nodiscard]] Value at(std::string_view key) const;
  /// What an object's __setstate__ would get; None if nothing.
  [[nodiscard]] Value state() const;

 private:
  friend class Pickle;
  Value(const Pickle& pickle, Cell cell) : pickle_(&pickle), cell_(cell) {}

  [[nodiscard]] const Node& node() const { return pickle_->nodes_[cell_]; }
  [[nodiscard]] Value part(std::size_t index) const;
  [[nodiscard]] std::string_view letters() const;
  [[nodiscard]] std::optional<Value> look_up(std::string_view key) const;
  void expect(bool holds, std::string_view wanted) const;

  const Pickle* pickle_;
  Cell cell_;
};

using Value = Pickle::Value;

}  // namespace reshard::checkpoints
