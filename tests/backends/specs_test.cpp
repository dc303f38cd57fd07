// From a spec and a config to a layout, or to a refusal.

#include <map>

#include "backends/checkpoints/checkpoint.h"
#include "interface/support/fail.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/random.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

/// The reason, after the spec that the message must quote.
std::string refusal(const std::string& spec, const std::string& model, const std::string& changes = "{}") {
  const std::string message = message_of([&] { return layout_of(spec, config_of(model, changes)); });
  const std::string quote = "layout '" + spec + "': ";
  CHECK(message.substr(0, quote.size()) == quote);
  return message.substr(std::min(quote.size(), message.size()));
}

Layout hf(const std::string& model, const std::string& changes = "{}") {
  return layout_of("hf", config_of(model, changes));
}

TEST_CASE("a spec that is misspelt is refused") {
  CHECK_THAT(refusal("zero3", "llama"), mentions("there is no layout named 'zero3'"));
  CHECK(refusal("fsdp1:tp=2", "llama") == "there is no key 'tp'; the keys are replicate, shard, experts");
  CHECK(refusal("hf:tp=1", "llama") == "this layout takes no keys");
  CHECK(refusal("vllm:tp", "llama") == "'tp' is not of the form key=value");
  CHECK(refusal("vllm:tp=2,tp=2", "llama") == "tp is given twice");
  for (const std::string size : {"0", "-2", "", "2x", "1.5", "99999999999"}) {
    CHECK(refusal("vllm:tp=" + size, "llama") == "tp must be a whole number from 1 to 1048576, not '" + size + "'");
  }
  CHECK_THAT(refusal("vllm:release=0.1", "llama"), mentions("release '0.1' are not known"));
  CHECK_THAT(refusal("megatron:tp=1048576,pp=1048576,dp=1048576", "llama"), mentions("1 to 1048576 ranks"));
  CHECK_THAT(message_of([] { return layout_of("vllm", config_of("llama"), {.delivery = Delivery::tensors}); }),
             mentions("only hf can be delivered as whole tensors"));
}

TEST_CASE("a layout that does not divide is refused, with the numbers") {
  for (const std::string name : {"megatron", "vllm"}) {
    INFO(name);
    CHECK(refusal(name + ":tp=3", "llama") == "8 query heads do not split evenly over tp=3");
    CHECK(refusal(name + ":tp=2", "llama", R"({"num_attention_heads":6,"num_key_value_heads":3})") ==
          "tp=2 neither divides the 3 KV heads nor is a multiple of them");
    CHECK_THAT(refusal(name + ":tp=4", "llama", R"({"intermediate_size":6})"), mentions("6 rows of "));
    CHECK_THAT(refusal(name + ":tp=4", "mixtral", R"({"intermediate_size":6})"), mentions("6 rows of "));
    CHECK(refusal(name + ":tp=2,ep=2", "llama") == "ep=2 needs a model with experts");
  }
  CHECK(refusal("vllm:tp=3", "llama", R"({"num_attention_heads":6,"num_key_value_heads":3,"vocab_size":100})") ==
        "128 rows of the padded vocabulary do not split evenly over tp=3");
  CHECK_THAT(refusal("vllm:tp=4,ep=2", "mixtral"), mentions("ep must be 1 or"));
  CHECK(refusal("vllm:tp=8,ep=8", "qwen3_moe") == "tp=8 exceeds the 6 experts");
  CHECK(refusal("vllm:tp=2,dp=2,ep=2", "mixtral") == "ep must be 1 or equal to tp x dp=4, not 2");
  CHECK_THAT(refusal("vllm:dp=11", "mixtral"), mentions("do not split evenly over tp x dp=11"));
  CHECK(refusal("vllm:pp=5", "llama") == "pp=5 exceeds the 4 layers");
  CHECK_THAT(refusal("vllm:pp=2", "glm4_moe", R"({"num_hidden_layers":2})"), mentions("stage 0 has none"));
  CHECK_THAT(refusal("vllm:pp=2,release=0.10", "llama"), mentions("not supported for release 0.10"));
  CHECK_THAT(refusal("vllm:release=0.10", "mistral"), mentions("how vLLM 0.10 holds a mistral model"));
  CHECK_THAT(refusal("vllm:tp=1048576,dp=1048576,pp=1048576", "llama"), mentions("exceeds 1048576 ranks"));
  CHECK(refusal("megatron:pp=3", "llama") == "4 layers do not split evenly over pp=3");
  CHECK(refusal("megatron:pp=2,vpp=3", "llama") == "2 layers of one stage do not split evenly over vpp=3");
  CHECK(refusal("megatron:vpp=2", "llama") == "vpp, first and last need pp of 2 or more");
  CHECK_THAT(refusal("megatron:pp=2,first=1,last=1", "llama"), mentions("leave 2 of the 4 layers"));
  CHECK_THAT(refusal("megatron:pp=3,first=4", "llama"), mentions("leave 0 of the 4 layers"));
  CHECK(refusal("megatron:dp=3,ep=3", "mixtral") == "4 experts do not split evenly over ep=3");
  CHECK_THAT(refusal("megatron:tp=2,ep=2", "mixtral"), mentions("etp=2 x ep=2 does not divide"));
}

TEST_CASE("a tensor that vLLM's model lacks is refused by name") {
  CHECK_THAT(refusal("vllm", "qwen3", R"({"attention_bias":true})"),
             mentions("has no place for model.layers.0.self_attn.o_proj.bias"));
}

TEST_CASE("configs of transformers 4 and 5 give the same layout") {
  CHECK(hf("qwen3_moe", R"({"num_local_experts":null,"num_experts":6})") == hf("qwen3_moe"));
  CHECK(hf("llama", R"({"dtype":null,"torch_dtype":"float16"})") == hf("llama", R"({"dtype":"float16"})"));
  CHECK(hf("llama", R"({"head_dim":null})") == hf("llama"));
  CHECK(hf("llama", R"({"model_type":null})") == hf("llama"));
  CHECK(hf("llama", R"({"num_key_value_heads":null})") == hf("llama", R"({"num_key_value_heads":8})"));
  CHECK(hf("qwen3", R"({"head_dim":null})") == hf("qwen3", R"({"head_dim":128})"));
}

TEST_CASE("a Qwen3-MoE whose layers are all dense is cut with no regard for its experts") {
  const auto engine = [](const std::string& changes) {
    return layout_of("vllm:tp=8,release=0.10", config_of("qwen3_moe", changes));
  };
  CHECK(engine(R"({"num_local_experts":0})") == engine(R"({"decoder_sparse_step":100})"));
}

TEST_CASE("the megatron spec has MTP layers where Megatron saved them") {
  const Layout saved = checkpoints::Checkpoint::open(data("checkpoints/mtp--megatron-tp2-pp2"), {}).layout;
  const Layout made = layout_of("megatron:tp=2,pp=2,last=1,mtp=1", config_of("deepseek_v3_lite"));
  REQUIRE(made.ranks() == saved.ranks());
  for (int rank = 0; rank < made.ranks(); ++rank) {
    std::map<std::string, Buffer> wanted;
    // The hub's copies of the embedding and the head come first, and are overwritten here.
    for (const Buffer& buffer : saved.buffers(rank)) wanted[buffer.name] = buffer;
    // The reader passes over the last stage's copy of the embedding.
    const std::string embedding = "embedding.word_embeddings.weight";
    wanted.emplace(embedding, buffer_of(made, rank % 2, embedding));
    CHECK(made.buffers(rank).size() == wanted.size());
    for (const Buffer& buffer : made.buffers(rank)) {
      CAPTURE(rank, buffer.name);
      CHECK(buffer.pieces == wanted.at(buffer.name).pieces);
    }
  }
  CHECK(refusal("megatron:mtp=1", "llama") == "a llama model has no MTP layers");
}

TEST_CASE("weights have the type that is asked for, else the config's, else bf16") {
  const auto type = [](const std::string& changes, std::optional<DType> dtype = {}) {
    return layout_of("vllm", config_of("llama", changes), {.dtype = dtype}).buffers(0).front().dtype;
  };
  CHECK(type(R"({"dtype":"float16"})", DType::f32) == DType::f32);
  CHECK(type(R"({"dtype":"float16"})") == DType::f16);
  CHECK(type(R"({"dtype":null,"torch_dtype":"torch.float32"})") == DType::f32);
  CHECK(type(R"({"dtype":"auto"})") == DType::bf16);
}

TEST_CASE("a config that is wrong is refused, with the file and the key") {
  const auto refusal_of = [](const std::string& changes) { return message_of([&] { return hf("mixtral", changes); }); };
  CHECK_THAT(refusal_of(R"({"model_type":"gpt2"})"), mentions("config.json: the model_type is 'gpt2'"));
  CHECK_THAT(refusal_of(R"({"hidden_size":null})"), mentions("config.json: 'hidden_size' is missing"));
  CHECK_THAT(refusal_of(R"({"vocab_size":-1})"), mentions("config.json: 'vocab_size' is -1, and must be between"));
  CHECK_THAT(refusal_of(R"({"vocab_size":"many"})"),
             mentions("config.json: 'vocab_size' is 'many', and must be a whole"));
  CHECK_THAT(refusal_of(R"({"tie_word_embeddings":"no"})"), mentions("config.json: 'tie_word_embeddings' is 'no'"));
  CHECK_THAT(refusal_of(R"({"dtype":"float7"})"), mentions("config.json: 'dtype': 'float7'"));
  CHECK_THAT(refusal_of(R"({"num_key_value_heads":3})"), mentions("4 query heads do not form groups around 3"));
  CHECK_THAT(refusal_of(R"({"num_hidden_layers":100000000})"), mentions("exceed the limit"));
  CHECK_THAT(refusal_of("[]"), mentions("config.json does not hold a JSON object"));
}

TEST_CASE("random models go from random trainers to random engines, unless a spec is refused") {
  int synced = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const char* model =
        random.pick({"llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3", "deepseek_v3_lite"});
    // Braces, unlike a call's arguments, are evaluated in order.
    const std::array sizes{random.pick({2, 4, 6}), random.pick({4, 12}), random.pick({1, 2, 4}),
                           random.between(1, 200), random.between(1, 9), random.pick({4, 6, 12}),
                           random.between(0, 1)};
    const std::string config = config_of(
        model,
        fmt::format(R"({{"num_hidden_layers":{},"num_attention_heads":{},"num_key_value_heads":{},"vocab_size":{},)"
                    R"("hidden_size":{},"intermediate_size":{},"tie_word_embeddings":{},"head_dim":2}})",
                    sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6] == 1));
    const auto key = [&](const char* name, std::initializer_list<int> values) {
      return fmt::format("{}={},", name, random.pick(values));
    };
    const auto spec = [](const Names& parts) {
      std::string text;
      for (const std::string& part : parts) text += part;
      return text.substr(0, text.size() - 1);
    };
    const std::string megatron =
        spec({"megatron:", key("tp", {1, 2, 4}), key("pp", {1, 2, 2}), key("vpp", {1, 1, 1, 2}), key("dp", {1, 2}),
              key("ep", {1, 1, 2}), key("etp", {1, 2})});
    const std::string from =
        random.pick({spec({"fsdp1:", key("shard", {1, 5, 16}), key("replicate", {1, 2})}),
                     spec({"fsdp2:", key("shard", {1, 3, 8}), key("tp", {1, 2, 3})}), megatron, megatron});
    const std::string to = random.pick<std::string>({"hf", "vllm:tp=2", "vllm:tp=3", "vllm:tp=4", "vllm:tp=4,ep=4"});
    CAPTURE(seed, config, from, to);

    std::vector<Side> sides;
    const std::string refused = message_of([&] {
      sides = {Side(layout_of(from, config, {.dtype = DType::f32})), Side(layout_of(to, config))};
    });
    if (sides.empty()) {
      CHECK(refused.starts_with("layout '"));
    } else {
      CHECK(sync(sides[0], sides[1], {.threads = 1}) == "right");
      ++synced;
    }
  }
  CHECK(synced > 100);
}

}  // namespace
}  // namespace reshard::test
