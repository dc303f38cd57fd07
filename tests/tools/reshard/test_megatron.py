"""Checkpoints of the models that Megatron-Bridge builds: hybrids, towers, and experts that the hub stacks."""

import json
import shutil

from support import BAD_INPUT, CHECKPOINTS, MODELS, ProgramTest, read_config, read_tensors

SAVED = {
    "qwen3_5": "megatron-dist-tp2-pp2",
    "qwen3_next": "megatron-tp2-pp2-etp2",
    "nemotron_h": "megatron-tp2-pp2-ep2-etp1",
    "gpt_oss": "megatron-dist-tp2-ep2-etp1",
}

# A model, changes to its config, and what the error names.
OTHER_MODELS = [
    # Each of these leaves every shape as it is, so only the saved settings show it.
    ("qwen3_5", {"vision_config": {"num_heads": 2}}, "vision_config.num_heads 4, but .* with 2"),
    ("qwen3_next", {"linear_num_key_heads": 1, "linear_key_head_dim": 16}, "linear_num_key_heads 2, but"),
    ("nemotron_h", {"n_groups": 4, "ssm_state_size": 5}, "mamba_num_groups 2, but"),
    ("nemotron_h", {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}, "num_attention_heads 4, but"),
    # These change tensors.
    ("qwen3_5", {"text_config": {"layer_types": ["full_attention", "linear_attention"]}}, r"layers\.[02]\.self_att"),
    ("qwen3_5", {"text_config": {"layer_types": ["full_attention"]}}, "layer_types does not have an entry for each"),
    ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "attn_output_gate is false"),
    ("qwen3_5", {"vision_config": {"depth": 1}}, "a stack of 1 under vision_model.decoder.layers"),
    ("qwen3_5", {"tie_word_embeddings": True}, "lm_head.weight"),
    ("qwen3_next", {"num_experts": 2}, "num_moe_experts 4, but"),
    ("qwen3_next", {"shared_expert_intermediate_size": 14}, "shared_experts.linear_fc"),
    ("nemotron_h", {"layers_block_type": ["mlp", "linear_attention", "full_attention", "moe"]}, r"layers\.0\.mixer"),
    ("nemotron_h", {"num_hidden_layers": 5}, "num_hidden_layers is 5, but the kinds of 4 layers"),
    ("nemotron_h", {"moe_latent_size": None}, "latent_proj|experts.linear_fc"),
    ("gpt_oss", {"intermediate_size": 20}, "experts.linear_fc"),
    ("gpt_oss", {"attention_bias": False}, "linear_(qkv|proj).bias"),
]


def merged(config, changes):
    nested = {key: merged(config[key], value) for key, value in changes.items() if isinstance(value, dict)}
    return config | changes | nested


class MegatronTest(ProgramTest):
    def copy_of(self, model, changes=None):
        folder = self.scratch / model
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(CHECKPOINTS / f"{model}--{SAVED[model]}", folder)
        (folder / "config.json").write_text(json.dumps(merged(read_config(folder), changes or {})))
        return folder

    def change_settings(self, folder, *changes):
        (path,) = folder.glob("*/run_config.yaml")
        for old, new in changes:
            self.assertIn(old, path.read_text())
            path.write_text(path.read_text().replace(old, new))

    def test_each_converts_to_what_bridge_loaded_and_has_its_digest(self):
        for model, case in SAVED.items():
            with self.subTest(model):
                saved, hub = CHECKPOINTS / f"{model}--{case}", CHECKPOINTS / f"{model}--safetensors"
                self.convert(saved, "--overwrite")
                self.assert_same(read_tensors(self.out), read_tensors(hub))
                self.reshard("verify", saved, hub)
                digests = {self.json_of("inspect", folder, "--digest")["digest"] for folder in (saved, hub)}
                self.assertEqual(len(digests), 1)

    def test_another_models_config_is_refused(self):
        for model, changes, words in OTHER_MODELS:
            with self.subTest(model=model, changes=changes):
                self.assert_refused(self.copy_of(model, changes), mentions=words)

    def test_a_setting_that_one_family_needs_is_refused_for_another(self):
        for name in "layernorm_zero_centered_gamma", "attention_output_gate":
            with self.subTest(name):
                qwen, gpt = self.copy_of("qwen3_5"), self.copy_of("gpt_oss")
                self.change_settings(qwen, (f"{name}: true", f"{name}: false"))
                self.assert_refused(qwen, mentions=f"does not set {name}, but .* a qwen3_5 model only if")
                self.change_settings(gpt, (f"{name}: false", f"{name}: true"))
                self.assert_refused(gpt, mentions=f"sets {name}, so")

    def test_tokens_are_not_taken_for_padding(self):
        folder = self.copy_of("gpt_oss", {"vocab_size": 90})
        self.convert(folder)  # 256 is what 90 is padded to.
        self.assertEqual(read_tensors(self.out)["lm_head.weight"].shape, [90, 24])
        shutil.rmtree(self.out)
        self.change_settings(folder, ("should_pad_vocab: false", "should_pad_vocab: true"))
        self.assert_refused(folder, mentions="has vocab_size 256, but .* with 90")
        self.change_settings(
            folder, ("should_pad_vocab: true", "should_pad_vocab: false"), (" vocab_size: 256", " vocab_size: 9216")
        )
        self.assert_refused(folder, mentions="has vocab_size 9216, but .* with 90")

    def test_nor_are_they_without_saved_settings(self):
        folder = self.scratch / "run"
        shutil.copytree(CHECKPOINTS / "mixtral--megatron-dist-singleton-ep2/model/dist_ckpt", folder)
        metadata = (folder / ".metadata").read_bytes()
        (folder / "config.json").write_text(json.dumps(read_config(MODELS / "mixtral")))
        self.reshard("inspect", folder)
        # In the pickle, 128 rows of 16 become 251 rows, which is no multiple of anything.
        self.assertIn(b"K\x80K\x10", metadata)
        (folder / ".metadata").write_bytes(metadata.replace(b"K\x80K\x10", b"K\xfbK\x10"))
        self.assert_refused(folder, mentions="has vocab_size 251, but .* with 67")

    def test_a_head_that_no_stage_used_is_not_taken_for_a_trained_one(self):
        folder = self.copy_of("qwen3_next", {"tie_word_embeddings": False})
        self.assert_refused(folder, mentions="a run that tied the head to the embedding, but")

    def test_stacked_experts_are_not_left_out_of_fp8(self):
        hub = CHECKPOINTS / "gpt_oss--safetensors"
        self.assert_refused(hub, "--dtype", "fp8-block", mentions="gate_up_proj is a stack of experts")

    def test_only_a_hybrid_has_that_spec(self):
        plan = ("--from", "megatron:hybrid=1", "--to", "hf")
        self.reshard("plan", CHECKPOINTS / "nemotron_h--safetensors", *plan)
        done = self.reshard("plan", CHECKPOINTS / "gpt_oss--safetensors", *plan, status=BAD_INPUT)
        self.assertIn("a gpt_oss model is never a HybridModel", done.stderr)
