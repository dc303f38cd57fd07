// Shardings that weight syncs are known to get wrong, each on the smallest model that shows it.

#include <set>

#include "interface/support/fail.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens.weight";

/// For each rank, the rows in its buffer `name` in the order of memory, as in "q_proj 0:4, k_proj 0:2, 8 zeros".
Names rows_in(const Layout& layout, const std::string& name) {
  Names ranks;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    Buffer buffer = buffer_of(layout, rank, name);
    std::ranges::sort(buffer.pieces, {}, &Piece::offset);
    std::string& text = ranks.emplace_back();
    for (const Piece& piece : buffer.pieces) {
      const std::string module = piece.tensor.name.substr(0, piece.tensor.name.rfind('.'));
      text += fmt::format("{}{} {}:{}", text.empty() ? "" : ", ", module.substr(module.rfind('.') + 1),
                          piece.box[0].begin, piece.box[0].end);
    }
    for (const Interval& range : buffer.padding)
      text += fmt::format(", {} of zeros", range.size() / buffer.shape.back());
  }
  return ranks;
}

using Numbers = std::vector<std::set<int>>;

/// For each rank, the numbers that follow `word` in the names of its tensors.
Numbers numbers_after(const std::string& word, const Layout& layout) {
  Numbers numbers(layout.ranks());
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    for (const Buffer& buffer : layout.buffers(rank)) {
      for (const Piece& piece : buffer.pieces) {
        const std::size_t at = piece.tensor.name.find(word);
        if (at != std::string::npos) numbers[rank].insert(std::stoi(piece.tensor.name.substr(at + word.size())));
      }
    }
  }
  return numbers;
}

/// With `from` replaced by `to` in the names of its tensors.
Side renamed(const Layout& layout, const std::string& from, const std::string& to) {
  Ranks ranks = Side(layout).ranks;
  for (std::vector<Buffer>& buffers : ranks) {
    for (Buffer& buffer : buffers) {
      for (Piece& piece : buffer.pieces) {
        if (piece.tensor.name.starts_with(from)) piece.tensor.name.replace(0, from.size(), to);
      }
    }
  }
  return Side(ranks);
}

/// Without the buffers whose names end in `name`.
Side without(const Layout& layout, const std::string& name) {
  Ranks ranks = Side(layout).ranks;
  for (std::vector<Buffer>& buffers : ranks) {
    std::erase_if(buffers, [&](const Buffer& buffer) { return buffer.name.ends_with(name); });
  }
  return Side(ranks);
}

std::string sync_to(const std::string& spec, const std::string& config, const Side& trainer,
                    const Options& options = {}) {
  const Side engine(layout_of(spec, config));
  try {
    return sync(trainer, engine, options);
  } catch (const InputError& error) {
    return error.what();
  }
}

TEST_CASE("uneven or empty shard: FSDP2's last ranks are short, and still take part") {
  const std::string seven = config_of("llama", R"({"vocab_size":7})");
  const std::string six = config_of("llama", R"({"vocab_size":6})");
  const Layout uneven = layout_of("fsdp2:shard=3", seven);
  const Layout with_empty = layout_of("fsdp2:shard=4", six);
  CHECK(rows_in(uneven, kEmbedding) == Names{"embed_tokens 0:3", "embed_tokens 3:6", "embed_tokens 6:7"});
  CHECK(rows_in(with_empty, kEmbedding) == Names{"embed_tokens 0:2", "embed_tokens 2:4", "embed_tokens 4:6", ""});
  CHECK(sync_to("vllm:tp=2", seven, Side(uneven)) == "right");
  CHECK(sync_to("vllm:tp=2", six, Side(with_empty)) == "right");
}

TEST_CASE("two cuts of one axis: TP cuts first, and FSDP cuts what is left") {
  CHECK(rows_in(layout_of("fsdp2:shard=2,tp=2", config_of("llama", R"({"vocab_size":8})")), kEmbedding) ==
        Names{"embed_tokens 0:2", "embed_tokens 4:6", "embed_tokens 2:4", "embed_tokens 6:8"});
}

TEST_CASE("layer numbering: virtual stages take turns, and two layers cannot claim one number") {
  const std::string config = config_of("llama", R"({"num_hidden_layers":8})");
  const Layout layout = layout_of("megatron:pp=2,vpp=2", config);
  CHECK(numbers_after("layers.", layout) == Numbers{{0, 1, 4, 5}, {2, 3, 6, 7}});
  CHECK_THAT(sync_to("vllm", config, renamed(layout, "model.layers.2.", "model.layers.0.")),
             mentions("missing from the source: model.layers.2."));
}

TEST_CASE("uneven pipeline: a short last stage has short chunks") {
  const std::string config = config_of("llama", R"({"num_hidden_layers":10})");
  CHECK(numbers_after("layers.", layout_of("megatron:pp=3,vpp=2,last=2", config)) ==
        Numbers{{0, 1, 5, 6}, {2, 3, 7, 8}, {4, 9}});
}

TEST_CASE("expert numbering: local experts are read from every DP rank, under their global numbers") {
  const std::string config = config_of("mixtral");
  const Layout layout = layout_of("megatron:dp=2,ep=2", config);
  CHECK(numbers_after("experts.", layout) == Numbers{{0, 1}, {2, 3}});
  CHECK(buffer_of(layout, 1, "decoder.layers.0.mlp.experts.local_experts.0.linear_fc2.weight").pieces[0].tensor.name ==
        "model.layers.0.block_sparse_moe.experts.2.w2.weight");
  CHECK(sync_to("vllm:tp=2", config, Side(layout)) == "right");
}

TEST_CASE("experts cut their own way: they follow ETP, and the rest follows TP") {
  const std::string config = config_of("mixtral");
  const bool cut = GENERATE(false, true);
  const Layout layout = layout_of(cut ? "megatron:tp=2,etp=2" : "megatron:tp=2,etp=1", config);
  CHECK(rows_in(layout, "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight")[1] ==
        (cut ? "w1 10:20, w3 10:20" : "w1 0:20, w3 0:20"));
  CHECK(rows_in(layout, "decoder.layers.0.self_attention.linear_qkv.weight")[1] ==
        "q_proj 8:16, k_proj 4:8, v_proj 4:8");
  CHECK(sync_to("vllm:tp=2", config, Side(layout)) == "right");
}

TEST_CASE("fused gate/up: each rank's halves are parted and joined again") {
  const std::string config = config_of("llama", R"({"intermediate_size":4})");
  const Layout trainer = layout_of("megatron:tp=2", config);
  CHECK(rows_in(trainer, "decoder.layers.0.mlp.linear_fc1.weight") ==
        Names{"gate_proj 0:2, up_proj 0:2", "gate_proj 2:4, up_proj 2:4"});
  CHECK(rows_in(layout_of("vllm", config), "model.layers.0.mlp.gate_up_proj.weight") ==
        Names{"gate_proj 0:4, up_proj 0:4"});
  CHECK(sync_to("vllm", config, Side(trainer)) == "right");
}

TEST_CASE("few KV heads, source: Megatron cuts through a query group") {
  const std::string config = config_of("llama", R"({"num_attention_heads":4,"num_key_value_heads":1,"head_dim":1})");
  const Layout trainer = layout_of("megatron:tp=2", config);
  CHECK(rows_in(trainer, "decoder.layers.0.self_attention.linear_qkv.weight") ==
        Names{"q_proj 0:3", "q_proj 3:4, k_proj 0:1, v_proj 0:1"});
  CHECK(sync_to("hf", config, Side(trainer)) == "right");
}

TEST_CASE("few KV heads, target: neighbouring ranks each get all of one head") {
  const std::string config = config_of("llama");
  CHECK(rows_in(layout_of("vllm:tp=4", config), "model.layers.0.self_attn.qkv_proj.weight") ==
        Names{"q_proj 0:8, k_proj 0:4, v_proj 0:4", "q_proj 8:16, k_proj 0:4, v_proj 0:4",
              "q_proj 16:24, k_proj 4:8, v_proj 4:8", "q_proj 24:32, k_proj 4:8, v_proj 4:8"});
  CHECK(sync_to("vllm:tp=4", config, Side(layout_of("fsdp1:shard=3", config))) == "right");
}

TEST_CASE("vocabulary padding: the target gets zeros, and none of the source's padding") {
  const std::string config = config_of("llama", R"({"vocab_size":100})");
  const Layout trainer = layout_of("megatron:tp=2", config);
  CHECK(rows_in(trainer, "embedding.word_embeddings.weight") ==
        Names{"embed_tokens 0:100, 28 of zeros", ", 128 of zeros"});
  CHECK(rows_in(layout_of("vllm", config), kEmbedding) == Names{"embed_tokens 0:100, 28 of zeros"});
  // A test's source has noise for padding.
  CHECK(sync_to("vllm", config, Side(trainer)) == "right");
}

TEST_CASE("tied embeddings: the last stage's copy may be there or not, and a target's gets filled") {
  const std::string config = config_of("qwen2");
  const Layout pipeline = layout_of("megatron:pp=2", config);
  CHECK(buffer_of(pipeline, 1, "output_layer.weight").pieces[0].tensor.name == kEmbedding);
  for (const Side& trainer : {Side(pipeline), without(pipeline, "output_layer.weight")}) {
    CHECK(sync_to("vllm:tp=2", config, trainer) == "right");
    CHECK(sync_to("megatron:pp=2", config, trainer) == "right");
  }
}

TEST_CASE("state that is no parameter: a router's bias on stage 1 is sent, or missed") {
  const std::string config = config_of("deepseek_v3");
  const Layout trainer = layout_of("megatron:pp=2,first=1", config);
  CHECK(buffer_of(trainer, 1, "decoder.layers.0.mlp.router.expert_bias").dtype == DType::f32);
  CHECK(sync_to("vllm:tp=2", config, Side(trainer)) == "right");
  CHECK(sync_to("vllm:tp=2", config, without(trainer, "layers.0.mlp.router.expert_bias")) ==
        "missing from the source: model.layers.1.mlp.gate.e_score_correction_bias");
}

TEST_CASE("extra towers and heads: they are mapped or excluded, and never dropped unseen") {
  const std::string config = config_of("llama");
  const Layout language = layout_of("hf", config);
  Ranks ranks = Side(language).ranks;
  ranks.push_back({all_of({"visual.blocks.0.weight", {8, 8}}), all_of({"value_head.weight", {1, 32}})});
  CHECK(sync_to("vllm", config, Side(ranks)) ==
        "unused, as the target has no place for it: visual.blocks.0.weight, value_head.weight");
  CHECK(sync(Side(ranks), Side(ranks)) == "right");
  Names only;
  for (const Tensor& tensor : language.tensors()) only.push_back(tensor.name);
  CHECK(sync_to("vllm", config, Side(ranks), {.only = only}) == "right");
}

TEST_CASE("LoRA and wrappers: prefixed names and adapters are refused, so the bare base never arrives") {
  const std::string config = config_of("llama");
  const Layout base = layout_of("hf", config);
  CHECK_THAT(sync_to("vllm", config, renamed(base, "", "base_model.model.")),
             mentions("no place for it: base_model.model.model.embed_tokens.weight"));
  Ranks adapted = Side(base).ranks;
  adapted[0].push_back(all_of({"model.layers.0.self_attn.q_proj.lora_A.weight", {1, 32}}));
  CHECK_THAT(sync_to("vllm", config, Side(adapted)),
             mentions("no place for it: model.layers.0.self_attn.q_proj.lora_A"));
}

TEST_CASE("FP8 blocks: a cut that would leave a block without its scale is refused") {
  const std::string config = config_of("llama");
  const std::string name = "model.layers.0.mlp.down_proj.weight";
  Ranks ranks = Side(layout_of("hf", config)).ranks;
  std::ranges::find(ranks[0], name, &Buffer::name)->dtype = DType::f8_e4m3;
  CHECK_THAT(sync_to("vllm:tp=2", config, Side(ranks)), mentions(name + " is F8_E4M3 in the source"));
  CHECK_THAT(message_of([&] { return layout_of("vllm:tp=2", config, {.dtype = DType::f8_e4m3}); }),
             mentions("tp=2 would split a block of FP8: it cuts model.layers.0.self_attn.q_proj.weight"));
}

TEST_CASE("MTP layers: an engine without a draft model refuses them by name") {
  const std::string config = config_of("deepseek_v3", R"({"num_nextn_predict_layers":1})");
  Ranks ranks = Side(layout_of("hf", config)).ranks;
  CHECK(sync_to("vllm:tp=2", config, Side(ranks)) == "right");
  ranks[0].push_back(all_of({"model.layers.3.eh_proj.weight", {16, 32}}));
  CHECK_THAT(sync_to("vllm:tp=2", config, Side(ranks)), mentions("no place for it: model.layers.3.eh_proj.weight"));
}

}  // namespace
}  // namespace reshard::test
