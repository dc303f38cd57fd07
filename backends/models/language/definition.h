// A Definition is a file of docs/families.md, parsed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/language/expression.h"
#include "interface/support/json.h"

namespace reshard::language {

/// Null for a field that is left out.
using Field = std::shared_ptr<const Expression>;
using Fields = std::map<std::string, Field, std::less<>>;

struct Entry;
using Block = std::shared_ptr<const std::vector<Entry>>;

/// The members are the file's fields. Each kind has only some.
struct Entry {
  enum class Kind : std::uint8_t { group, check, tensor, copy, view, parameter };

  Kind kind = Kind::group;
  std::string place;
  Field condition, hub, megatron, bias, heads, tied_to, copy_of, view, require, otherwise, config, count, parameter,
      copies;
  std::vector<Field> shape, segments, of;
  std::optional<std::size_t> tp;
  bool fp8 = false, fp32 = false, buffer = false, padded = false, or_whole = false;

  Fields let;
  std::string counter;  ///< `for`.
  std::string use;      ///< Empty if the entries are written out.
  Block entries;
};

struct Definition {
  std::string name;  ///< The model_type, or the library's.
  bool is_library = false;
  std::string architecture;
  Json defaults = Json::object();
  Field config, mtp;
  Fields let, settings, engine_config;
  std::map<std::string, Block, std::less<>> blocks;
  std::map<std::string, Entry, std::less<>> holders;  ///< The groups under "vllm" and "sglang".
  /// The names in its expressions and the blocks that it uses, by which a misspelt one is found.
  std::set<std::string> mentioned;
};

/// Finds what a file names in `like` or `include`, or throws InputError.
using Finder = std::function<const Definition&(const std::string& name, bool is_library)>;

/// With all that it inherits. Throws InputError, naming the family and the field.
/// If `is_strict`, so does a name in `let` or `blocks` that nothing uses.
[[nodiscard]] Definition read_definition(const Json& file, const Finder& find, bool is_strict);

/// A misspelt field would otherwise pass for one that was left out.
void require_fields(const Json& object, std::initializer_list<std::string_view> known);

/// From 1 to 256 letters, digits, '_', '-' and '.'.
[[nodiscard]] bool is_plain(std::string_view name);
/// Throws InputError, naming `place`, if it is not.
void require_plain(std::string_view name, std::string_view place);
[[nodiscard]] std::string text_at(const Json& object, const char* key);
/// A text that is plain.
[[nodiscard]] std::string name_at(const Json& object, const char* key);
[[nodiscard]] const Json& list_at(const Json& object, const char* key);

}  // namespace reshard::language
