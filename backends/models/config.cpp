#include "backends/models/config.h"

#include <regex>

#include "interface/layout/casts.h"
#include "interface/support/file.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

constexpr std::int64_t kMaxConfigBytes = std::int64_t{16} << 20;
// Far above any model's, and low enough that products of two cannot overflow.
constexpr std::int64_t kMaxCount = std::int64_t{1} << 28;

}  // namespace

struct Config::Document {
  std::string text;
  Json json;

  /// Applies `read` to the value of `key`, if it has one.
  template <class Read>
  auto get(const std::string& origin, const char* key, Read read) const -> std::optional<decltype(read(json))> {
    const auto value = json.find(key);
    if (value == json.end() || value->is_null()) return std::nullopt;
    return within(fmt::format("{}: '{}'", origin, key), [&] { return reading_json([&] { return read(*value); }); });
  }
};

Config::Config(std::string_view text, std::string origin) : origin_(std::move(origin)) {
  document_ =
      std::make_shared<Document>(Document{std::string(text), within(origin_, [&] { return parse_json(text); })});
  if (!document_->json.is_object()) fail("{} does not hold a JSON object", origin_);
}

Config Config::read(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
  return {read_text(file, kMaxConfigBytes), file.string()};
}

const std::string& Config::text() const { return document_->text; }

const Json& Config::json() const { return document_->json; }

Json Config::settings() const {
  return within(origin_, [&] { return parse_json(text(), NonFinite::tagged); });
}

Config Config::with(const Json& settings) const {
  if (settings == this->settings()) return *this;
  // Every release of transformers reads the bare word.
  static const std::regex tagged(R"re(\{\s{1,200}"__float__": "(NaN|-?Infinity)"\s{1,200}\})re");
  const std::string text = settings.dump(2, ' ', false, Json::error_handler_t::replace);
  return {std::regex_replace(text, tagged, "$1") + '\n', origin_};
}

bool Config::has(const char* key) const {
  return document_->get(origin_, key, [](const Json& /*value*/) { return true; }).has_value();
}

std::optional<std::int64_t> Config::find_count(std::initializer_list<const char*> keys) const {
  const auto read = [](const Json& value) {
    const std::int64_t count = as_integer(value);
    if (count < 0 || count > kMaxCount) fail("{} is not between 0 and {}", count, kMaxCount);
    return count;
  };
  for (const char* key : keys) {
    if (const std::optional<std::int64_t> count = document_->get(origin_, key, read)) return count;
  }
  return std::nullopt;
}

std::int64_t Config::size(std::initializer_list<const char*> keys) const {
  const std::int64_t count = find_count(keys).value_or(0);
  if (count == 0) fail("{}: '{}' is missing or 0", origin_, *keys.begin());
  return count;
}

std::vector<std::int64_t> Config::counts(const char* key) const {
  return document_->get(origin_, key, as_integers).value_or(std::vector<std::int64_t>{});
}

bool Config::flag(const char* key, bool if_absent) const {
  return document_->get(origin_, key, [](const Json& value) { return value.get<bool>(); }).value_or(if_absent);
}

std::string Config::text(const char* key) const {
  const auto read = [](const Json& value) {
    return value.empty() ? std::string() : (value.is_array() ? value.front() : value).get<std::string>();
  };
  return document_->get(origin_, key, read).value_or("");
}

std::string Config::architecture() const {
  const std::string name = text("architectures");
  return name.starts_with("FSDP") ? name.substr(std::string_view("FSDP").size()) : name;
}

std::optional<DType> Config::dtype() const {
  for (const char* key : {"dtype", "torch_dtype"}) {
    std::string name = text(key);
    if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
    if (name.empty() || name == "auto") continue;
    return within(fmt::format("{}: '{}'", origin_, key), [&] { return parse_dtype(name); });
  }
  return std::nullopt;
}

std::string Config::text_for(std::optional<DType> dtype) const {
  // The text is edited rather than printed anew, to keep its order and the spelling of its numbers.
  std::string text = document_->text.substr(document_->text.find('{'));
  if (!dtype) return text;
  // Nested configs, such as a vision tower's, have these keys too.
  static const std::regex entry(
      R"re(("(?:torch_)?dtype"\s{0,9}:\s{0,9})(?:null|"(?:auto|(?:torch\.)?(?:b?float(?:16|32|64)?|half|double))"))re");
  text = std::regex_replace(text, entry, fmt::format("$1\"{}\"", torch_name(*dtype)));
  if (const Json& json = document_->json; !json.contains("dtype") && !json.contains("torch_dtype")) {
    text.insert(1, fmt::format("\n  \"torch_dtype\": \"{}\"{}", torch_name(*dtype), json.empty() ? "" : ","));
  }
  return text;
}

}  // namespace reshard
