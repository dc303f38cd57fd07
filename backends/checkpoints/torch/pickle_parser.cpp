// Follows a pickle's opcodes to fill its tables. Python's pickletools module documents each of them.

#include <array>
#include <bit>
#include <span>

#include "backends/checkpoints/torch/cursor.h"
#include "backends/checkpoints/torch/pickle.h"

namespace reshard::checkpoints {
namespace {

enum class Opcode : std::uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  long4 = 0x8b,
  short_binunicode = 0x8c,
  binunicode8 = 0x8d,
  binbytes8 = 0x8e,
  empty_set = 0x8f,
  additems = 0x90,
  frozenset = 0x91,
  newobj_ex = 0x92,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
  bytearray8 = 0x96,
};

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
    if (next() != Opcode::proto) fail("it is not a pickle of protocol 2 or later");
    if (const std::uint64_t protocol = input_.number(1); protocol < 2 || protocol > 5) {
      fail("the pickle has protocol {}, and reshard reads 2 to 5", protocol);
    }
    for (Opcode opcode = next(); opcode != Opcode::stop; opcode = next()) {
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

  Opcode next() { return static_cast<Opcode>(input_.number(1)); }

  void step(Opcode opcode) {
    // clang-format off
    switch (opcode) {
      case Opcode::frame: return input_.skip(8);
      case Opcode::mark: return open_mark();
      case Opcode::pop: return drop(1);
      case Opcode::pop_mark: return drop(close_mark());

      case Opcode::none: return push(kNone);
      case Opcode::newfalse: return push_integer(0);
      case Opcode::newtrue: return push_integer(1);
      case Opcode::binint1: return push_integer(static_cast<std::int64_t>(input_.number(1)));
      case Opcode::binint2: return push_integer(static_cast<std::int64_t>(input_.number(2)));
      case Opcode::binint: return read_signed(4);
      case Opcode::long1: return read_signed(input_.number(1));
      case Opcode::long4: return read_signed(input_.number(4));
      case Opcode::short_binunicode: return read_text(input_.number(1));
      case Opcode::binunicode: return read_text(input_.number(4));
      case Opcode::binunicode8: return read_text(input_.number(8));
      case Opcode::binfloat: return pass_over(8);
      case Opcode::short_binbytes: return pass_over(input_.number(1));
      case Opcode::binbytes: return pass_over(input_.number(4));
      case Opcode::binbytes8:
      case Opcode::bytearray8: return pass_over(input_.number(8));

      case Opcode::empty_tuple: return collect(Kind::tuple, 0);
      case Opcode::tuple1: return collect(Kind::tuple, 1);
      case Opcode::tuple2: return collect(Kind::tuple, 2);
      case Opcode::tuple3: return collect(Kind::tuple, 3);
      case Opcode::tuple: return collect(Kind::tuple, close_mark());
      case Opcode::frozenset: return collect(Kind::list, close_mark());
      case Opcode::empty_list:
      case Opcode::empty_set: return collect(Kind::list, 0);
      case Opcode::empty_dict: return collect(Kind::dict, 0);
      case Opcode::append: return extend(Kind::list, 1);
      case Opcode::appends:
      case Opcode::additems: return extend(Kind::list, close_mark());
      case Opcode::setitem: return extend(Kind::dict, 2);
      case Opcode::setitems: return extend(Kind::dict, close_mark());

      case Opcode::global: return read_global();
      case Opcode::stack_global: return join_global();
      case Opcode::newobj_ex: drop(1); return make_object();
      case Opcode::newobj:
      case Opcode::reduce: return make_object();
      case Opcode::binpersid: return make_persistent_id();
      case Opcode::build: return set_state();

      case Opcode::memoize: return remember(memo_.size());
      case Opcode::binput: return remember(input_.number(1));
      case Opcode::long_binput: return remember(input_.number(4));
      case Opcode::binget: return recall(input_.number(1));
      case Opcode::long_binget: return recall(input_.number(4));
      default: damaged(fmt::format("the opcode {:#04x} is not one that a checkpoint uses", static_cast<int>(opcode)));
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
    if (size > (node.roomy ? std::bit_ceil<std::size_t>(node.size) : node.size)) grow(node, size);
    std::ranges::copy(top(count), pickle_.cells_.begin() + node.begin + node.size);
    set_size(node, size);
    drop(count);
  }

  /// Most containers are filled at once, and get just the room that they need. The others get room to double.
  void grow(Node& node, std::size_t size) {
    std::deque<Cell>& cells = pickle_.cells_;
    const std::size_t begin = cells.size();
    node.roomy = node.size > 0;
    cells.resize(begin + (node.roomy ? std::bit_ceil(size) : size));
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
