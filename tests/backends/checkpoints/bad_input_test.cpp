// Real checkpoints, damaged as they are in practice. Each must be refused with the file and the cause.

#include <sys/stat.h>

#include "support/catch.h"
#include "support/scratch.h"
#include "tests/backends/checkpoints/logical.h"

namespace reshard::test {
namespace {

namespace fs = std::filesystem;

/// A copy of a checkpoint, to damage.
class Copy {
 public:
  explicit Copy(const std::string& name)
      : folder_(scratch_.copy((name.find("--") == std::string::npos ? "models/" : "checkpoints/") + name)) {}

  [[nodiscard]] fs::path operator/(const std::string& name) const { return folder_ / name; }
  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] std::string refusal() const { return test::refusal(folder_); }

 private:
  Scratch scratch_;
  fs::path folder_;
};

struct Needed {
  std::string checkpoint;
  std::string file;
};

/// One of each kind of file that a checkpoint cannot do without.
const std::vector<Needed> kNeeded{
    {"mixtral", "model.safetensors"},
    {"mixtral--bin-indexed", "pytorch_model-00002-of-00002.bin"},
    {"mixtral--bin-indexed", "pytorch_model.bin.index.json"},
    {"mixtral--bin-indexed", "config.json"},
    {"mixtral--fsdp2-s3", "model_world_size_3_rank_0.pt"},
    {"mixtral--fsdp1-s3", "model_world_size_3_rank_2.pt"},
    {"gpt2--fsdp2-s2-r2", "model_world_size_4_rank_3.pt"},
    {"mixtral--dcp-s3", ".metadata"},
    {"mixtral--dcp-s3", "__1_0.distcp"},
    {"gpt2--dcp-s2-r2-uncoordinated", "__0.metadata"},
    {"gpt2--dcp-s2-r2-uncoordinated", "__3.metadata"},
    {"qwen3--megatron-pp3-uneven", "iter_0000001/mp_rank_00_002/model_optim_rng.pt"},
    {"mixtral--megatron-tp2-ep2-etp1", "iter_0000001/mp_rank_00_000/model_optim_rng.pt"},
    {"qwen2--megatron-dist-tp2", "iter_0000001/__0_0.distcp"},
    {"mixtral--vllm-tp2", "model-rank-1-part-0.safetensors"},
    {"mixtral--vllm-tp2", "reshard.json"},
};

TEST_CASE("a file that is missing, short, empty or not a file is named") {
  for (const Needed& needed : kNeeded) {
    const Copy copy(needed.checkpoint);
    const fs::path path = copy / needed.file;
    CAPTURE(path);
    const std::uintmax_t size = fs::file_size(path);
    for (const std::uintmax_t left : {size - 3, size / 2, std::uintmax_t{9}, std::uintmax_t{0}}) {
      fs::resize_file(path, left);
      CHECK_THAT(copy.refusal(), mentions(needed.file) && (mentions("cut short") || mentions("parse error")));
    }

    write_bytes(path, "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 1000\n");
    CHECK_THAT(copy.refusal(), mentions(needed.file + " is a Git LFS pointer"));

    fs::remove(path);
    CHECK_THAT(copy.refusal(), mentions(needed.file));
    REQUIRE(::mkfifo(path.c_str(), 0600) == 0);
    CHECK_THAT(copy.refusal(), mentions(needed.file + " is not a regular file"));
  }
}

TEST_CASE("a folder that is no checkpoint says what was looked for") {
  const Scratch scratch;
  CHECK_THAT(refusal(scratch.path()), mentions("FOLDER holds no weights: no model.safetensors"));
  CHECK_THAT(refusal(scratch / "absent"), mentions("cannot read the folder FOLDER: No such file"));
  CHECK_THAT(refusal(data("checkpoints/odd--bin-legacy")), mentions("pytorch_model.bin: it is a bare pickle"));
}

TEST_CASE("FSDP's files must be those of one save") {
  const Copy copy(GENERATE("mixtral--fsdp2-s3", "mixtral--fsdp1-s3"));
  const fs::path first = copy / "model_world_size_3_rank_0.pt";
  const fs::path second = copy / "model_world_size_3_rank_1.pt";

  SECTION("a rank twice leaves a gap") {
    write_bytes(second, read_bytes(first));
    CHECK_THAT(copy.refusal(),
               mentions("FOLDER: part of model.embed_tokens.weight is missing") && mentions("[23:46, 0:16]"));
  }
  SECTION("a rank of another world overlaps") {
    write_bytes(second, read_bytes(data("checkpoints/mixtral--fsdp2-s5-inner/model_world_size_5_rank_1.pt")));
    CHECK_THAT(copy.refusal(), mentions("model.embed_tokens.weight is doubly claimed") && mentions("[14:28, 0:16]"));
  }
  SECTION("a rank of another model has other shapes") {
    write_bytes(second, read_bytes(data("checkpoints/qwen2--fsdp2-s2-tp2/model_world_size_4_rank_1.pt")));
    CHECK_THAT(copy.refusal(), mentions("rank_1.pt: model.embed_tokens.weight has two shapes, [67, 16] and [307, 24]"));
  }
  SECTION("a rank of another precision has other types") {
    // Pushing None and popping it keeps the pickle's length.
    replace_in(second, "BFloat16Storage\n", "HalfStorage\nN0N0");
    CHECK_THAT(copy.refusal(), mentions("rank_1.pt: model.embed_tokens.weight is F16, but BF16 in an earlier file"));
  }
  SECTION("two worlds in one folder") {
    fs::copy_file(first, copy / "model_world_size_2_rank_0.pt");
    CHECK_THAT(copy.refusal(), mentions("mixes the files of two saves, by 2 ranks and by 3"));
  }
  SECTION("a rank beyond the world") {
    fs::copy_file(first, copy / "model_world_size_3_rank_3.pt");
    CHECK_THAT(copy.refusal(), mentions("model_world_size_3_rank_3.pt is the file of a rank that cannot exist"));
  }
}

TEST_CASE("Megatron's folders must be those of one save") {
  const Copy copy("qwen3--megatron-pp3-uneven");
  const fs::path last = copy / "iter_0000001/mp_rank_00_002/model_optim_rng.pt";

  SECTION("a stage is missing") {
    const std::string stage = GENERATE("mp_rank_00_000", "mp_rank_00_002");
    fs::remove_all(copy / "iter_0000001" / stage);
    CHECK_THAT(copy.refusal(), mentions(stage + "/model_optim_rng.pt is missing from a checkpoint of tp=1, pp=3"));
  }
  SECTION("a stage is there twice") {
    write_bytes(last, read_bytes(copy / "iter_0000001/mp_rank_00_001/model_optim_rng.pt"));
    CHECK_THAT(copy.refusal(),
               mentions("holds 7 layers under decoder.layers, but config.json describes a model with 6"));
  }
  SECTION("a stage is from another step") {
    std::string bytes = read_bytes(last);
    // The key is followed by its place in the memo, and then by a one-byte integer.
    bytes[bytes.find("K\x01", bytes.find(std::string("\x09\0\0\0iteration", 13))) + 1] = 2;
    write_bytes(last, without_checksums(bytes));
    CHECK_THAT(copy.refusal(), mentions("mp_rank_00_002/model_optim_rng.pt: it is from iteration 2"));
  }
}

TEST_CASE("a Megatron rank's file must be in its own folder") {
  const Copy copy("mixtral--megatron-tp2-ep2-etp1");
  const fs::path first = copy / "iter_0000001/mp_rank_00_000/model_optim_rng.pt";
  const fs::path second = copy / "iter_0000001/mp_rank_01_001/model_optim_rng.pt";
  const std::string of_second = read_bytes(second);
  write_bytes(second, read_bytes(first));
  CHECK_THAT(copy.refusal(), mentions("mp_rank_01_001/model_optim_rng.pt: it was saved by rank 0"));
  write_bytes(first, of_second);
  CHECK_THAT(copy.refusal(), mentions("it was saved by rank 1, and belongs in mp_rank_01_001"));
}

TEST_CASE("every rank with experts of its own is needed") {
  const Copy copy("mixtral--megatron015-grouped-tp2-ep2");
  fs::remove_all(copy / "mp_rank_01_001");
  CHECK_THAT(copy.refusal(), mentions("mp_rank_01_001/model_optim_rng.pt is missing"));
}

TEST_CASE("Megatron's torch format loses experts if ETP is above TP") {
  const Copy copy("mixtral--megatron-tp2-ep2-etp1");
  replace_in(copy / "iter_0000001/mp_rank_00_000/model_optim_rng.pt", "args", "xxxx");
  write_bytes(copy / "iter_0000001/run_config.yaml",
              "model:\n  tensor_model_parallel_size: 2\n  expert_tensor_parallel_size: 4\n");
  CHECK_THAT(copy.refusal(), mentions("ranks overwrote each other's files"));
}

TEST_CASE("an MTP layer is all there or not at all") {
  for (const char* name : {"mtp--safetensors", "mtp--megatron-tp2-pp2", "mtp--megatron-dist-ep2-etp2"}) {
    CAPTURE(name);
    const Copy copy(name);
    patch_json(copy / "config.json", R"({"num_nextn_predict_layers": null})");
    CHECK(copy.refusal() == "(it was accepted)");
    CHECK(differences(assemble(copy.folder(), {.exclude = {"model.layers.3.*"}}),
                      load_wholes(data("models/deepseek_v3_lite"))) == kSame);
    CHECK_THAT(refusal(copy.folder(), {.exclude = {"*.3.hnorm.*"}}),
               mentions("model.layers.3.hnorm.weight is missing"));
  }
}

TEST_CASE("the number of MTP layers is limited") {
  const Copy copy("mtp--megatron-dist-ep2-etp2");
  replace_in(copy / "iter_0000001/.metadata", "mtp.layers.0.enorm", "mtp.layers.99.norm");
  CHECK_THAT(copy.refusal(), mentions("100 MTP layers, and the limit is 64"));
}

TEST_CASE("without args, Megatron's folders are read only if something else says what they hold") {
  const auto remove_args = [](const Copy& copy) {
    for (const fs::path& rank : fs::directory_iterator(copy / "iter_0000001")) {
      replace_in(rank / "model_optim_rng.pt", "args", "xxxx");
    }
  };
  const Copy experts("mixtral--megatron-tp2-ep2-etp1");
  remove_args(experts);
  CHECK_THAT(experts.refusal(), mentions("it has no args, which are needed to tell what the folder mp_rank_00_000"));
  write_bytes(experts / "iter_0000001/run_config.yaml",
              "model:\n  tensor_model_parallel_size: 2\n  expert_model_parallel_size: 2\n"
              "  expert_tensor_parallel_size: 1\n");
  CHECK(differences(assemble(experts.folder()), load_wholes(data("models/mixtral"))) == kSame);

  const Copy dense("qwen3--megatron-pp3-uneven");
  remove_args(dense);
  CHECK(differences(assemble(dense.folder()), load_wholes(data("models/qwen3"))) == kSame);
}

TEST_CASE("settings that change what Megatron's weights mean are refused") {
  SECTION("in verl's file") {
    const Copy copy("mixtral--megatron-dist-singleton-ep2");
    patch_json(copy / "transformer_config.json", R"({"layernorm_zero_centered_gamma": true})");
    CHECK_THAT(copy.refusal(), mentions("transformer_config.json sets layernorm_zero_centered_gamma"));
  }
  SECTION("in run_config.yaml, if there are no args") {
    const Copy copy("qwen2--megatron-dist-tp2");
    replace_in(copy / "iter_0000001/.metadata", "common_state/", "unread_state/");
    CHECK(differences(assemble(copy.folder()), load_wholes(data("models/qwen2"))) == kSame);
    const fs::path settings = copy / "iter_0000001/run_config.yaml";
    replace_in(settings, "rotary_interleaved: false", "rotary_interleaved: true");
    CHECK_THAT(copy.refusal(), mentions("run_config.yaml sets rotary_interleaved"));
    write_bytes(settings, "\xef\xbb\xbfmodel: \r\n# A note.\r\n\r\n  rotary_interleaved:  True # Another.\r\n");
    CHECK_THAT(copy.refusal(), mentions("run_config.yaml sets rotary_interleaved"));
    const auto refusal_of = [&](const std::string& text) {
      write_bytes(settings, text);
      return copy.refusal();
    };
    for (const char* text : {"model:\n    rotary_interleaved: true\n", "model: {transformer: {rotary_interleaved: 1}}",
                             "a: &a\n  rotary_interleaved: true\nmodel: *a\n",
                             "model: !!python/object:bridge.Provider\n  act: !!python/name:torch.relu ''\n"
                             "  shape: !!python/tuple [1, 2]\n  rotary_interleaved: true\n"}) {
      CHECK_THAT(refusal_of(text), mentions("run_config.yaml sets rotary_interleaved"));
    }
    for (const char* text : {"", "text", "- model", "model: 3", "model: &a {transformer: *a}", "other: {a: 1}"}) {
      CHECK_THAT(refusal_of(text), mentions("run_config.yaml has no settings under 'model:'"));
    }
    CHECK_THAT(refusal_of("model:\n  a: [1\n"), mentions("run_config.yaml is not YAML: line 3: "));
    CHECK_THAT(refusal_of(std::string(100'000, '[')), mentions("levels deep, which is too many"));
    CHECK_THAT(refusal_of(std::string(1 << 20, ' ')), mentions("the limit for such a file is 524288"));
  }
}

TEST_CASE("HuggingFaceStorageWriter's shards are read only where the config tells if one is lost") {
  const Copy copy("mixtral--dcp-safetensors-s3");
  const auto shard = [&](int number) {
    return copy / ("shard-0000" + std::to_string(number) + "-model-00001-of-00001.safetensors");
  };
  SECTION("the last rank is lost") {
    fs::remove(shard(3));
    CHECK_THAT(copy.refusal(),
               mentions("model.embed_tokens.weight has shape [46, 16], but config.json calls for [67, 16]"));
  }
  SECTION("another is lost") {
    fs::remove(shard(1));
    CHECK_THAT(copy.refusal(), mentions("no source rank holds [0:23, 0:16]"));
  }
  SECTION("a part has no offsets") {
    replace_in(shard(2), "saved_offsets", "other_offsets");
    CHECK_THAT(copy.refusal(), mentions("shard-00002") && mentions("saved_offsets"));
  }
  SECTION("the architecture is unknown") {
    patch_json(copy / "config.json", R"({"model_type": "unheard_of"})");
    CHECK_THAT(copy.refusal(), mentions("save with enable_consolidation=True"));
  }
}

TEST_CASE("the config of another model is refused") {
  const auto with = [](const std::string& checkpoint, std::string_view patch, const std::string& folder = "") {
    const Copy copy(checkpoint);
    patch_json(copy / folder / "config.json", patch);
    return copy.refusal();
  };
  for (const char* name : {"mixtral", "mixtral--dcp-s3", "mixtral--megatron-tp2-ep2-etp1", "mixtral--megatron015-dist",
                           "mixtral--megatron015-grouped-tp2-ep2", "mixtral--vllm-tp2"}) {
    for (const char* patch : {R"({"num_hidden_layers": 1})", R"({"num_hidden_layers": 3})", R"({"hidden_size": 32})",
                              R"({"intermediate_size": 40})", R"({"num_local_experts": 2})", R"({"vocab_size": 999})",
                              R"({"num_key_value_heads": 1})", R"({"model_type": "llama"})"}) {
      CAPTURE(name, patch);
      CHECK_THAT(with(name, patch), mentions("config"));
    }
  }
  CHECK_THAT(with("mixtral--fsdp2-s3", R"({"intermediate_size": 40})", "huggingface"),
             mentions("experts.0.w1.weight has shape [20, 16], but huggingface/config.json calls for [40, 16]"));

  // In these, every tensor that the config calls for is there in its shape.
  CHECK_THAT(with("llama", R"({"num_hidden_layers": 1})"),
             mentions("has no such tensor") && mentions("model.layers.1."));
  CHECK_THAT(with("qwen2", R"({"model_type": "llama"})"),
             mentions("_proj.bias is stored, but the model that config.json"));
  CHECK_THAT(with("qwen2--megatron-dist-tp2", R"({"num_attention_heads": 2, "num_key_value_heads": 1})"),
             mentions("has num_attention_heads 4, but config.json describes a model with 2"));
  CHECK_THAT(with("qwen2--megatron-pp2-vpp2", R"({"vocab_size": 300})"), mentions("has vocab_size 307"));

  CHECK_THAT(with("mixtral--megatron015-dist", R"({"model_type": "odd"})"), mentions("the model_type is 'odd'"));
}

TEST_CASE("an architecture with no table is checked against its config in buffer list") {
  const auto with = [](std::string_view patch, const checkpoints::OpenOptions& options = {}) {
    const Copy copy("qwen3");
    patch_json(copy / "config.json", R"({"model_type": "novel"})");
    patch_json(copy / "config.json", patch);
    return refusal(copy.folder(), options);
  };
  CHECK_THAT(with(R"({"num_hidden_layers": 7})"),
             mentions("6 layers are stored, but config.json describes a model with 7"));
  CHECK_THAT(with(R"({"num_hidden_layers": 5})"), mentions("6 layers are stored"));
  CHECK_THAT(with(R"({"hidden_size": 999})"), mentions("model.norm.weight has shape") && mentions("calls for [999]"));
  CHECK_THAT(with(R"({"vocab_size": 999})"), mentions("config.json has a vocab_size of 999"));
  for (const char* patch : {"{}", R"({"num_hidden_layers": 5, "num_nextn_predict_layers": 1})", R"({"vocab_size": 2})",
                            R"({"hidden_size": [8, 16]})"}) {
    CHECK(with(patch) == "(it was accepted)");
  }
  CHECK(with("{}", {.exclude = {"model.layers.5.*"}}) == "(it was accepted)");

  const Copy gpt2("gpt2--dcp-s2-nested");
  patch_json(gpt2 / "config.json", R"({"n_embd": 768})");
  CHECK_THAT(gpt2.refusal(), mentions("config.json describes a model of width 768, but no tensor has such an axis"));
}

TEST_CASE("a malformed config is refused with its key") {
  const Copy copy("llama");
  const std::string clean = read_bytes(copy / "config.json");
  const auto with = [&](std::string_view patch) {
    write_bytes(copy / "config.json", clean);
    patch_json(copy / "config.json", patch);
    return copy.refusal();
  };
  CHECK_THAT(with(R"({"hidden_size": null})"), mentions("config.json: 'hidden_size' is missing"));
  CHECK_THAT(with(R"({"hidden_size": 1.5})"),
             mentions("config.json: 'hidden_size' is 1.5, and must be a whole number"));
  CHECK_THAT(with(R"({"vocab_size": -1})"), mentions("config.json: 'vocab_size' is -1, and must be between"));
  CHECK_THAT(with(R"({"tie_word_embeddings": "no"})"), mentions("config.json: 'tie_word_embeddings'"));
  CHECK_THAT(with(R"({"num_hidden_layers": 100000000})"), mentions("exceed the limit of 1048576 tensors"));
  CHECK_THAT(with("[]"), mentions("config.json does not hold a JSON object"));

  write_bytes(copy / "config.json", std::string("\xff\xfe{\0}\0", 6));
  CHECK_THAT(copy.refusal(), mentions("config.json is not UTF-8 text: it has zero bytes, as UTF-16 does"));
  write_bytes(copy / "config.json", std::string(100'000, '['));
  CHECK_THAT(copy.refusal(), mentions("config.json: JSON is nested more than 64 levels deep"));
  fs::resize_file(copy / "config.json", (16 << 20) + 1);
  CHECK_THAT(copy.refusal(), mentions("config.json has 16777217 bytes, and the limit"));
}

TEST_CASE("a name in a file cannot lead out of the checkpoint") {
  SECTION("in an index") {
    const Copy copy("mixtral--bin-indexed");
    const std::string file = "pytorch_model-00002-of-00002.bin";
    fs::rename(copy / file, copy / "../outside.bin");
    fs::create_directory(copy / "sub");
    const std::string name = GENERATE_REF(as<std::string>(), "../outside.bin", "sub/../../outside.bin",
                                          (copy.folder().parent_path() / "outside.bin").string());
    replace_in(copy / "pytorch_model.bin.index.json", file, name);
    CHECK_THAT(copy.refusal(), mentions("pytorch_model.bin.index.json names the file") && mentions("not inside"));
  }
  SECTION("in DCP's metadata") {
    const Copy copy("mixtral--dcp-s3");
    fs::rename(copy / "__1_0.distcp", copy / "../_0.distcp");
    replace_in(copy / ".metadata", "__1_0.distcp", "../_0.distcp");
    CHECK_THAT(copy.refusal(), mentions(".metadata names the file '../_0.distcp', which is not inside the checkpoint"));
  }
}

TEST_CASE("an index must agree with its files") {
  const Copy copy("mixtral--bin-indexed");
  const fs::path index = copy / "pytorch_model.bin.index.json";
  SECTION("it lists too much") {
    patch_json(index, R"({"weight_map": {"extra": "pytorch_model-00001-of-00002.bin"}})");
    CHECK_THAT(copy.refusal(), mentions("lists extra in pytorch_model-00001-of-00002.bin, which does not hold it"));
  }
  SECTION("it lists too little") {
    patch_json(index, R"({"weight_map": {"lm_head.weight": null}})");
    CHECK_THAT(copy.refusal(), mentions("holds lm_head.weight, which pytorch_model.bin.index.json does not list"));
  }
  SECTION("it lists nothing") {
    patch_json(index, R"({"weight_map": null})");
    CHECK_THAT(copy.refusal(), mentions("pytorch_model.bin.index.json: key 'weight_map' not found"));
  }
}

TEST_CASE("engine shards must agree with their manifest") {
  const Copy copy("mixtral--vllm-tp2");
  SECTION("in their types") {
    replace_in(copy / "reshard.json", "BF16", "F16");
    CHECK_THAT(copy.refusal(), mentions("model-rank-0-part-0.safetensors") && mentions("but reshard.json says"));
  }
  SECTION("and a link among them must lead somewhere") {
    fs::create_symlink("model-rank-1-part-1.safetensors", copy / "model-rank-1-part-1.safetensors");
    CHECK_THAT(copy.refusal(), mentions("cannot open model-rank-1-part-1.safetensors"));
  }
  SECTION("and the manifest must be of this version") {
    patch_json(copy / "reshard.json", R"({"version": 99})");
    CHECK_THAT(copy.refusal(), mentions("reshard.json: the layout has format version 99"));
  }
}

TEST_CASE("a tensor that is absent or stored twice is named") {
  const Copy copy("llama");
  Wholes wholes = load_wholes(copy.folder());
  wholes["module.model.norm.weight"] = wholes.at("model.norm.weight");
  save_wholes(copy.folder(), wholes);
  CHECK_THAT(copy.refusal(), mentions("model.safetensors: model.norm.weight is stored twice"));

  std::erase_if(wholes, [](const auto& entry) { return entry.first.ends_with("model.norm.weight"); });
  save_wholes(copy.folder(), wholes);
  CHECK_THAT(copy.refusal(), mentions("model.norm.weight is missing, and config.json calls for it"));
}

}  // namespace
}  // namespace reshard::test
