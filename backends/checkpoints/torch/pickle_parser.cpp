// Follows a pickle's opcodes to fill its tables. Python's pickletools module documents each of them.

#include <array>
#include <bit>
#include <span>

#include "backends/checkpoints/torch/cursor.h"
#include "backends/checkpoints/torch/pickle.h"

namespace reshard::checkpoints {
namespace {

constexpr std::uint64_t kProto = 0x80;
constexpr std::uint64_t kStop = '.';
constexpr std::int64_t kReadAhead = std::int64_t{64} << 10;
// Reading a real checkpoint takes about one step for each of its pickle's bytes.
constexpr std::int64_t kStepsPerByte = 32;
constexpr std::int64_t kFreeSteps = 4096;

}  // namespace

class Pickle::Parser {
 public:
  Parser(Pickle& pickle, Cursor input) : pickle_(pickle), input_(std::move(input)) {
    add_node(Kind::none, 0, 0);
    add_node(Kind::other, 0, 0);
  }

  Cell run() {
    if (input_.number(1) != kProto) fail("it is not a pickle of protocol 2 or later");
    if (const std::uint64_t protocol = input_.number(1); protocol < 2 || protocol > 5) {
      fail("the pickle has protocol {}, and reshard reads 2 to 5", protocol);
    }
    for (std::uint64_t opcode = input_.number(1); opcode != kStop; opcode = input_.number(1)) {
      step(opcode);
      if (2 * pickle_.nodes_.size() + pickle_.cells_.size() + memo_.size() + pickle_.text_.size() / sizeof(Cell) >=
          kMaxPickleCells) {
        fail("the pickle's values exceed the limit of {} bytes", kMaxPickleCells * sizeof(Cell));
      }
    }
    return pop();
  }

 private:
  static constexpr Cell kNone = 0;
  static constexpr Cell kOther = 1;

  void step(std::uint64_t opcode) {
    // clang-format off
    switch (opcode) {
      case 0x95: return input_.skip(8);                                               // FRAME
      case '(':  return open_mark();                                                  // MARK
      case '0':  return drop(1);                                                      // POP
      case '1':  return drop(close_mark());                                           // POP_MARK

      case 'N':  return push(kNone);                                                  // NONE
      case 0x89: return push_integer(0);                                              // NEWFALSE
      case 0x88: return push_integer(1);                                              // NEWTRUE
      case 'K':  return push_integer(static_cast<std::int64_t>(input_.number(1)));    // BININT1
      case 'M':  return push_integer(static_cast<std::int64_t>(input_.number(2)));    // BININT2
      case 'J':  return read_signed(4);                                               // BININT
      case 0x8a: return read_signed(input_.number(1));                                // LONG1
      case 0x8b: return read_signed(input_.number(4));                                // LONG4
      case 0x8c: return read_text(input_.number(1));                                  // SHORT_BINUNICODE
      case 'X':  return read_text(input_.number(4));                                  // BINUNICODE
      case 0x8d: return read_text(input_.number(8));                                  // BINUNICODE8
      case 'G':  return pass_over(8);                                                 // BINFLOAT
      case 'C':  return pass_over(input_.number(1));                                  // SHORT_BINBYTES
      case 'B':  return pass_over(input_.number(4));                                  // BINBYTES
      case 0x8e:                                                                      // BINBYTES8
      case 0x96: return pass_over(input_.number(8));                                  // BYTEARRAY8

      case ')':  return collect(Kind::tuple, 0);                                      // EMPTY_TUPLE
      case 0x85: return collect(Kind::tuple, 1);                                      // TUPLE1
      case 0x86: return collect(Kind::tuple, 2);                                      // TUPLE2
      case 0x87: return collect(Kind::tuple, 3);                                      // TUPLE3
      case 't':  return collect(Kind::tuple, close_mark());                           // TUPLE
      case 0x91: return collect(Kind::list, close_mark());                            // FROZENSET
      case ']':                                                                       // EMPTY_LIST
      case 0x8f: return collect(Kind::list, 0);                                       // EMPTY_SET
      case '}':  return collect(Kind::dict, 0);                                       // EMPTY_DICT
      case 'a':  return extend(Kind::list, 1);                                        // APPEND
      case 'e':                                                                       // APPENDS
      case 0x90: return extend(Kind::list, close_mark());                             // ADDITEMS
      case 's':  return extend(Kind::dict, 2);                                        // SETITEM
      case 'u':  return extend(Kind::dict, close_mark());                             // SETITEMS

      case 'c':  return read_global();                                                // GLOBAL
      case 0x93: return join_global();                                                // STACK_GLOBAL
      case 0x92: drop(1); return make_object();                                       // NEWOBJ_EX
      case 0x81:                                                                      // NEWOBJ
      case 'R':  return make_object();                                                // REDUCE
      case 'Q':  return make_persistent_id();                                         // BINPERSID
      case 'b':  return set_state();                                                  // BUILD

      case 0x94: return remember(memo_.size());                                       // MEMOIZE
      case 'q':  return remember(input_.number(1));                                   // BINPUT
      case 'r':  return remember(input_.number(4));                                   // LONG_BINPUT
      case 'h':  return recall(input_.number(1));                                     // BINGET
      case 'j':  return recall(input_.number(4));                                     // LONG_BINGET
      default: damaged(fmt::format("the opcode {:#04x} is not one that a checkpoint uses", opcode));
    }
    // clang-format on
  }

  [[noreturn]] void damaged(std::string_view why) const {
    fail("the pickle is damaged before its byte {}: {}", input_.position(), why);
  }

  void push(Cell cell) {
    if (stack_.size() == kMaxPickleStack) fail("the pickle's stack exceeds the limit of {} values", kMaxPickleStack);
    stack_.push_back(cell);
  }

  /// The top `count` values, which must all be above the last mark.
  [[nodiscard]] std::span<const Cell> top(std::size_t count) const {
    if (count > stack_.size() - (marks_.empty() ? 0 : marks_.back())) damaged("an opcode lacks its operands");
    return std::span(stack_).last(count);
  }

  void drop(std::size_t count) { stack_.resize(stack_.size() - top(count).size()); }

  Cell pop() {
    const Cell cell = top(1).front();
    stack_.pop_back();
    return cell;
  }

  void open_mark() {
    if (marks_.size() == kMaxPickleDepth) fail("the pickle is nested more than {} levels deep", kMaxPickleDepth);
    marks_.push_back(stack_.size());
  }

  /// Returns how many values were pushed since the mark.
  std::size_t close_mark() {
    if (marks_.empty()) damaged("an opcode lacks its mark");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  /// A size that does not fit is past the limit on cells, so run() stops before it is used.
  static void set_size(Node& node, std::size_t size) { node.size = size & (kMaxPickleCells - 1); }

  Cell add_node(Kind kind, std::size_t begin, std::size_t size) {
    set_size(pickle_.nodes_.emplace_back(Node{.begin = static_cast<std::uint32_t>(begin), .kind = kind}), size);
    return static_cast<Cell>(pickle_.nodes_.size() - 1);
  }

  Cell add_cells(Kind kind, std::span<const Cell> cells) {
    for (const Cell cell : cells) pickle_.cells_.push_back(cell);
    return add_node(kind, pickle_.cells_.size() - cells.size(), cells.size());
  }

  Cell add_text(Kind kind, std::string_view text) {
    pickle_.text_ += text;
    return add_node(kind, pickle_.text_.size() - text.size(), text.size());
  }

  [[nodiscard]] Kind kind_of(Cell cell) const { return Value(pickle_, cell).kind(); }
  Cell& field(Cell object, Field which) { return pickle_.cells_[pickle_.nodes_[object].begin + which]; }

  void push_integer(std::int64_t value) {
    const auto bits = static_cast<std::uint64_t>(value);
    if (bits < kSmall) return push(kSmall | static_cast<Cell>(bits));
    push(add_cells(Kind::integer, std::array{static_cast<Cell>(bits), static_cast<Cell>(bits >> 32)}));
  }

  void read_signed(std::uint64_t width) {
    if (width > 8) return pass_over(width);
    const std::uint64_t sign = width == 0 ? 0 : std::uint64_t{1} << (8 * width - 1);
    push_integer(static_cast<std::int64_t>((input_.number(width) ^ sign) - sign));
  }

  void read_text(std::uint64_t bytes) {
    if (bytes > kMaxPickleText) return pass_over(bytes);
    push(add_text(Kind::text, input_.take(bytes)));
  }

  void pass_over(std::uint64_t bytes) {
    input_.skip(bytes);
    push(kOther);
  }

  void collect(Kind kind, std::size_t count) {
    const Cell container = add_cells(kind, top(count));
    drop(count);
    push(container);
  }

  /// Moves `count` values into the container below them.
  void extend(Kind kind, std::size_t count) {
    Cell container = top(count + 1).front();
    if (kind_of(container) == Kind::object) {
      if (field(container, kItems) == kNone) field(container, kItems) = add_node(kind, 0, 0);
      container = field(container, kItems);
    }
    if (kind_of(container) != kind || (kind == Kind::dict && count % 2 != 0))
      damaged("items do not fit their container");

    Node& node = pickle_.nodes_[container];
    const std::size_t size = node.size + count;
    if (size > (node.has_room ? std::bit_ceil<std::size_t>(node.size) : node.size)) grow(node, size);
    std::ranges::copy(top(count), pickle_.cells_.begin() + node.begin + node.size);
    set_size(node, size);
    drop(count);
  }

  /// Most containers are filled at once, and get just the room that they need. The others get room to double.
  void grow(Node& node, std::size_t size) {
    std::deque<Cell>& cells = pickle_.cells_;
    const std::size_t begin = cells.size();
    node.has_room = node.size > 0;
    cells.resize(begin + (node.has_room ? std::bit_ceil(size) : size));
    std::copy_n(cells.begin() + node.begin, node.size, cells.begin() + static_cast<std::ptrdiff_t>(begin));
    node.begin = static_cast<std::uint32_t>(begin);
  }

  void read_global() {
    std::string name;
    for (int line = 0; line < 2; ++line) {
      for (char letter = input_.take(1)[0]; letter != '\n'; letter = input_.take(1)[0]) {
        if (name.size() > kMaxPickleText) damaged("a global's name does not end");
        name += letter;
      }
      if (line == 0) name += '.';
    }
    push(add_text(Kind::global, name));
  }

  void join_global() {
    const Value name(pickle_, pop());
    const Value module(pickle_, pop());
    push(add_text(Kind::global, fmt::format("{}.{}", module.text(), name.text())));
  }

  void make_object() {
    const Value arguments(pickle_, pop());
    const Value maker(pickle_, pop());
    if (arguments.kind() != Kind::tuple) damaged("an object's arguments are not a tuple");
    // Sizes are half of the objects in DCP's metadata.
    if (maker.name() == "torch.Size" && arguments.size() == 1) return push(arguments[0].cell_);
    push(add_cells(Kind::object, std::array{maker.cell_, arguments.cell_, kNone, kNone}));
  }

  void make_persistent_id() { push(add_cells(Kind::object, std::array{kNone, pop(), kNone, kNone})); }

  void set_state() {
    const Cell state = pop();
    const Cell object = top(1).front();
    if (kind_of(object) != Kind::object) damaged("a state is given to what is not an object");
    field(object, kState) = state;
  }

  /// Python numbers its memo from 0 with no gaps.
  void remember(std::uint64_t number) {
    if (number > memo_.size()) damaged("the memo's numbers skip ahead");
    if (number == memo_.size()) memo_.emplace_back();
    memo_[number] = top(1).front();
  }

  void recall(std::uint64_t number) {
    if (number >= memo_.size()) damaged("a value is used before it is defined");
    push(memo_[number]);
  }

  Pickle& pickle_;
  Cursor input_;
  std::vector<Cell> stack_;
  std::vector<std::size_t> marks_;
  std::deque<Cell> memo_;
};

Pickle::Pickle(const InputFile& file, Interval bytes) {
  if (bytes.size() > kMaxPickleBytes)
    fail("the pickle has {} bytes, and the limit is {}", bytes.size(), kMaxPickleBytes);
  allowance_ = kFreeSteps + kStepsPerByte * bytes.size();
  root_ = Parser(*this, Cursor(file, bytes, kReadAhead)).run();
}

}  // namespace reshard::checkpoints
