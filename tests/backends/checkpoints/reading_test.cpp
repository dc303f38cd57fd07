// What the trainers wrote must read as the model that they were given.

#include "support/catch.h"
#include "support/models.h"
#include "support/scratch.h"
#include "tests/backends/checkpoints/logical.h"

namespace reshard::test {
namespace {

namespace fs = std::filesystem;

fs::path checkpoint(const std::string& name) { return data("checkpoints/" + name); }

Wholes original(const std::string& model) { return load_wholes(model_folder(model)); }

Wholes with_prefix(const std::string& prefix, const Wholes& wholes) {
  Wholes renamed;
  for (const auto& [name, whole] : wholes) renamed[prefix + name] = whole;
  return renamed;
}

void move_to(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  fs::rename(from, to);
}

const Whole kOneFloat{"F32", {1}, "abcd"};

TEST_CASE("every saved checkpoint holds its model, bit for bit") {
  int count = 0;
  for (const fs::path& folder : fs::directory_iterator(data("checkpoints"))) {
    const std::string name = folder.filename();
    if (name.ends_with("-partial") || name.ends_with("-legacy")) continue;  // These are to be refused.
    CAPTURE(name);
    CHECK(differences(assemble(folder), original(name.substr(0, name.find("--")))) == kSame);
    ++count;
  }
  CHECK(count >= 30);
}

TEST_CASE("every model reads from its own safetensors") {
  for (const fs::path& folder : fs::directory_iterator(data("models"))) {
    CAPTURE(folder);
    CHECK(differences(assemble(folder), load_wholes(folder)) == kSame);
  }
}

TEST_CASE("the format is recognised from the contents") {
  const auto format = [](const std::string& name) { return checkpoints::Checkpoint::open(checkpoint(name)).format; };
  CHECK(format("gpt2--safetensors") == "safetensors");
  CHECK(format("gpt2--bin") == "pytorch");
  CHECK(format("mixtral--fsdp1-s3") == "fsdp");
  CHECK(format("mixtral--dcp-s3") == "dcp");
  CHECK(format("mixtral--dcp-safetensors-s3") == "dcp-safetensors");
  CHECK(format("qwen3--megatron-pp3-uneven") == "megatron");
  CHECK(format("qwen2--megatron-dist-tp2") == "megatron-dist");
  CHECK(format("mixtral--vllm-tp2") == "engine-shards");
}

TEST_CASE("accelerate's full state dict is read if there are no other weights") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("checkpoints/gpt2--bin");
  write_bytes(folder / "pytorch_model_fsdp.bin", "not an archive");
  CHECK(differences(assemble(folder), original("gpt2")) == kSame);
  fs::rename(folder / "pytorch_model.bin", folder / "pytorch_model_fsdp.bin");
  CHECK(differences(assemble(folder), original("gpt2")) == kSame);
}

TEST_CASE("a verl run reads from its root, its step or its actor") {
  const Scratch run;
  move_to(run.copy("checkpoints/mixtral--fsdp2-s3"), run / "global_step_20/actor");
  move_to(run.copy("checkpoints/gpt2--fsdp2-s2-r2"), run / "global_step_20/critic");
  CHECK(differences(assemble(run.path()), original("mixtral")) == kSame);

  // A later save that was interrupted.
  fs::create_directories(run / "global_step_30/actor");
  CHECK_THAT(refusal(run.path()), mentions("name one of its steps: global_step_20, global_step_30"));
  write_bytes(run / "latest_checkpointed_iteration.txt", "20");
  for (const char* part : {"", "global_step_20", "global_step_20/actor", "global_step_20/actor/"}) {
    CHECK(differences(assemble(run / part), original("mixtral")) == kSame);
  }
  CHECK(differences(assemble(run / "global_step_20/critic"), original("gpt2")) == kSame);
}

TEST_CASE("a Megatron run reads from its root or its step") {
  const Scratch scratch;
  const fs::path run = scratch.copy("checkpoints/qwen2--megatron-dist-tp2");
  CHECK(differences(assemble(run / "iter_0000001"), original("qwen2")) == kSame);
  fs::rename(run / "iter_0000001", run / "release");
  write_bytes(run / "latest_checkpointed_iteration.txt", "release\n");
  CHECK(differences(assemble(run), original("qwen2")) == kSame);
}

TEST_CASE("the tracker may have been written by hand") {
  const Scratch scratch;
  const fs::path run = scratch.copy("checkpoints/qwen2--megatron-dist-tp2");
  const auto tracking = [&](std::string_view text) {
    write_bytes(run / "latest_checkpointed_iteration.txt", text);
    return refusal(run);
  };
  for (const char* text : {"1\n", " 1\r\n\r\n", "0000001",
                           "\xef\xbb\xbf"
                           "1\r\n"})
    CHECK(tracking(text) == "(it was accepted)");
  CHECK_THAT(tracking("2"), mentions("no folder iter_0000002 or global_step_2"));
  CHECK_THAT(tracking("0 1"), mentions("latest_checkpointed_iteration.txt holds '0 1'"));
  CHECK_THAT(tracking("../x"), mentions("neither a number nor 'release'"));
  CHECK_THAT(tracking(""), mentions("neither a number nor 'release'"));
  CHECK_THAT(tracking(std::string("\xff\xfe"
                                  "1\0",
                                  4)),
             mentions("is not UTF-8"));
}

TEST_CASE("the links of the hub's cache are followed") {
  const Scratch cache;
  const fs::path snapshot = cache / "snapshots/abc123";
  move_to(cache.copy("checkpoints/mixtral--bin-indexed"), cache / "blobs");
  fs::create_directories(snapshot);
  for (const fs::path& blob : fs::directory_iterator(cache / "blobs")) {
    fs::create_symlink("../../blobs" / blob.filename(), snapshot / blob.filename());
  }
  CHECK(differences(assemble(snapshot), original("mixtral")) == kSame);

  fs::create_directory(cache / "refs");
  write_bytes(cache / "refs/main", "abc123");
  CHECK(differences(assemble(cache.path()), original("mixtral")) == kSame);
  write_bytes(cache / "refs/main", "../blobs");
  CHECK_THAT(refusal(cache.path()), mentions("refs/main names the file '../blobs', which is not inside"));

  fs::remove(cache / "blobs/pytorch_model-00002-of-00002.bin");
  CHECK_THAT(refusal(snapshot), mentions("cannot open pytorch_model-00002-of-00002.bin"));
}

TEST_CASE("a trainer's files win over whole tensors beside them, and its optimizer's are not opened") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("checkpoints/mixtral--fsdp2-s3");
  save_wholes(folder / "huggingface", {{"stale", kOneFloat}});
  save_wholes(folder, {{"stale", kOneFloat}});
  write_bytes(folder / "optim_world_size_3_rank_0.pt", "not an archive");
  write_bytes(folder / "extra_state_world_size_3_rank_0.pt", "not an archive");
  CHECK(differences(assemble(folder), original("mixtral")) == kSame);
}

TEST_CASE("wrappers come off the names, and derived buffers are dropped") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("models/llama");
  Wholes wholes = with_prefix(GENERATE("module.", "_orig_mod.", "module._orig_mod._fsdp_wrapped_module.",
                                       "pretrained_model.", "base_model.model."),
                              original("llama"));
  wholes["model.layers.0.self_attn.rotary_emb.inv_freq"] = kOneFloat;
  save_wholes(folder, wholes);
  CHECK(differences(assemble(folder), original("llama")) == kSame);
}

TEST_CASE("stacked experts are cut apart only where the hub has them apart") {
  const Scratch scratch;
  const std::string experts = "model.layers.0.mlp.experts.";
  const Wholes stacked{{experts + "gate_up_proj", {"U8", {2, 2, 3}, "ggguuuGGGUUU"}},
                       {experts + "down_proj", {"U8", {2, 3, 1}, "dddDDD"}}};
  save_wholes(scratch.path(), stacked);
  write_bytes(scratch / "config.json", R"({"model_type": "llama4_text", "num_local_experts": 2})");
  CHECK(differences(assemble(scratch.path()), stacked) == kSame);

  write_bytes(scratch / "config.json", R"({"model_type": "olmoe", "num_experts": 2})");
  const Wholes apart{{"0.gate_proj.weight", {"U8", {1, 3}, "ggg"}}, {"1.gate_proj.weight", {"U8", {1, 3}, "GGG"}},
                     {"0.up_proj.weight", {"U8", {1, 3}, "uuu"}},   {"1.up_proj.weight", {"U8", {1, 3}, "UUU"}},
                     {"0.down_proj.weight", {"U8", {3, 1}, "ddd"}}, {"1.down_proj.weight", {"U8", {3, 1}, "DDD"}}};
  CHECK(differences(assemble(scratch.path()), with_prefix(experts, apart)) == kSame);

  write_bytes(scratch / "config.json", R"({"model_type": "minimax", "num_local_experts": 2})");
  CHECK(assemble(scratch.path()).at("model.layers.0.block_sparse_moe.experts.1.w3.weight").bytes == "UUU");
}

TEST_CASE("a tied head comes out once, as the embedding") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("models/qwen2");
  Wholes wholes = original("qwen2");
  Whole& head = wholes["lm_head.weight"] = wholes.at("model.embed_tokens.weight");

  SECTION("when it is stored twice") {
    save_wholes(folder, wholes);
    CHECK(differences(assemble(folder), original("qwen2")) == kSame);
  }
  SECTION("when only the head is stored") {
    wholes.erase("model.embed_tokens.weight");
    save_wholes(folder, wholes);
    CHECK(differences(assemble(folder), original("qwen2")) == kSame);
  }
  SECTION("unless the config unties it") {
    save_wholes(folder, wholes);
    patch_json(folder / "config.json", R"({"tie_word_embeddings": false})");
    CHECK(differences(assemble(folder), wholes) == kSame);
  }
  SECTION("and one that training changed is refused") {
    head.bytes.back() ^= 1;
    save_wholes(folder, wholes);
    CHECK_THAT(refusal(folder), mentions("config.json sets tie_word_embeddings") && mentions("row 306"));
  }
}

TEST_CASE("what lies beside the model is kept, excluded or renamed") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("models/llama");
  Wholes wholes = original("llama");
  for (const char* name : {"v_head.summary.weight", "model.layers.0.mlp.up_proj.weight_scale_inv",
                           "model.layers.9.eh_proj.weight", "model.layers.9.enorm.weight"}) {
    wholes[name] = kOneFloat;
  }
  save_wholes(folder, wholes);
  CHECK(differences(assemble(folder), wholes) == kSame);

  const checkpoints::OpenOptions bare{.exclude = {"v_head.*", "*_scale_inv", "model.layers.9.*"}};
  CHECK(differences(assemble(folder, bare), original("llama")) == kSame);
  CHECK(checkpoints::Checkpoint::open(folder, bare).excluded.size() == 4);
  CHECK(differences(assemble(folder, {.rename = {{"v_head.summary.", "score."}}}), wholes) ==
        "score.weight v_head.summary.weight ");

  CHECK_THAT(refusal(folder, {.exclude = {"value_head.*"}}), mentions("no tensor matches the pattern 'value_head.*'"));
  CHECK_THAT(refusal(folder, {.rename = {{"value.", "x."}}}), mentions("the prefix 'value.'"));
  CHECK_THAT(refusal(folder, {.rename = {{"v_head.summary", "lm_head"}}}), mentions("the name lm_head.weight"));
}

TEST_CASE("a tensor that cannot be read is refused unless it is excluded") {
  const fs::path folder = checkpoint("gpt2--fsdp2-s2-partial");
  CHECK_THAT(refusal(folder), mentions("model_world_size_2_rank_0.pt: unreduced: it has the placement Partial"));
  CHECK(differences(assemble(folder, {.exclude = {"unreduced"}}), original("gpt2")) == kSame);
}

TEST_CASE("a model with a LoRA adapter is never read as the bare base") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("models/llama");
  const std::string query = "model.layers.0.self_attn.q_proj.";
  write_bytes(folder / "adapter_config.json", "{}");
  CHECK_THAT(refusal(folder), mentions("adapter_config.json is a PEFT adapter"));

  Wholes wholes = original("llama");
  wholes[query + "base_layer.weight"] = wholes.extract(query + "weight").mapped();
  wholes[query + "lora_A.default.weight"] = kOneFloat;
  save_wholes(folder, with_prefix("base_model.model.", wholes));
  CHECK_THAT(refusal(folder), mentions("lora_A.default.weight: it belongs to a PEFT adapter"));
  CHECK(differences(assemble(folder, {.exclude = {"*.lora_*"}}), original("llama")) == kSame);
}

TEST_CASE("a config reads the same however it was saved") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("checkpoints/mixtral--megatron-tp2-ep2-etp1");
  const fs::path config = folder / "config.json";

  SECTION("on Windows") {
    replace_in(config, "\n", "\r\n");
    write_bytes(config, "\xef\xbb\xbf" + read_bytes(config));
  }
  SECTION("with the names of other releases") {
    patch_json(config, R"({"dtype": null, "torch_dtype": "bfloat16", "num_local_experts": null, "num_experts": 4})");
  }
  SECTION("without what has a default") {
    patch_json(config, R"({"model_type": null, "head_dim": null, "tie_word_embeddings": null})");
  }
  SECTION("with what Python writes for infinity") { replace_in(config, "1000000.0", "Infinity"); }

  CHECK(differences(assemble(folder), original("mixtral")) == kSame);
  CHECK(Config::read(config).dtype() == DType::bf16);
  CHECK(Config::read(config).text_for(DType::bf16).starts_with('{'));
}

TEST_CASE("a config that is named replaces the checkpoint's own") {
  const Scratch scratch;
  const fs::path folder = scratch.copy("checkpoints/mixtral--dcp-s3");
  fs::remove(folder / "config.json");
  CHECK_THAT(refusal(folder), mentions("has no config.json; name one with --config"));
  CHECK(differences(assemble(folder, {.config = data("models/mixtral/config.json")}), original("mixtral")) == kSame);
}

TEST_CASE("a config's text changes only in its types") {
  const auto as_half = [](std::string_view text) { return Config(text, "config.json").text_for(DType::f16); };
  CHECK(as_half(R"({"z": 1e-06, "torch_dtype" : "bfloat16", "vision": {"dtype": null}})") ==
        R"({"z": 1e-06, "torch_dtype" : "float16", "vision": {"dtype": "float16"}})");
  CHECK(Config(as_half(R"({"z": 1})"), "config.json").dtype() == DType::f16);
  for (const std::string name : {"float", "float64", "double", "torch.half"}) {
    CHECK(as_half(R"({"dtype": ")" + name + R"("})") == R"({"dtype": "float16"})");
  }
  CHECK(Config(as_half("{}"), "config.json").dtype() == DType::f16);
}

}  // namespace
}  // namespace reshard::test
