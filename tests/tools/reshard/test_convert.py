"""What `convert` writes, and what it refuses to read."""

import json
import os
import shutil

from support import (
    BAD_INPUT,
    CHECKPOINTS,
    MODELS,
    ProgramTest,
    Tensor,
    floats,
    read_config,
    read_files,
    read_tensors,
    widened,
)

LLAMA = MODELS / "llama"


def types_of_weights(folder):
    """vLLM's files also have the scales of its KV cache."""
    return {tensor.dtype for name, tensor in read_tensors(folder).items() if not name.endswith("_scale")}


class WeightsTest(ProgramTest):
    def test_each_kind_of_checkpoint_becomes_its_model(self):
        for case in (
            "mixtral--fsdp1-s3",
            "mixtral--fsdp2-s3",
            "mixtral--dcp-s3",
            "mixtral--bin-indexed",
            "mixtral--vllm-tp2",
            "qwen2--megatron-pp2-vpp2",
            "qwen2--megatron-dist-tp2",
        ):
            with self.subTest(case):
                self.convert(CHECKPOINTS / case, "--overwrite")
                self.assert_same(read_tensors(self.out), read_tensors(MODELS / case.partition("--")[0]))

    def test_an_unknown_architecture_passes_through_but_has_no_engine_layout(self):
        self.assert_refused(CHECKPOINTS / "gpt2--fsdp2-s2-r2", to="vllm", mentions="gpt2")
        self.convert(CHECKPOINTS / "gpt2--fsdp2-s2-r2")
        self.assert_same(read_tensors(self.out), read_tensors(CHECKPOINTS / "gpt2--safetensors"))

    def test_engine_shards_convert_back(self):
        for model in sorted(MODELS.iterdir()):
            with self.subTest(model.name):
                shards = self.scratch / model.name
                self.reshard("convert", model, "--to", "vllm:tp=2", "-o", shards)
                self.assertEqual(
                    sorted(read_files(shards)),
                    ["config.json", *(f"model-rank-{rank}-part-0.safetensors" for rank in (0, 1)), "reshard.json"],
                )
                self.convert(shards, "--overwrite")
                self.assertEqual(sorted(read_files(self.out)), ["config.json", "model.safetensors"])
                wanted = read_tensors(model)
                if model.name == "glm4_moe":  # vLLM holds its router in fp32.
                    wanted |= {name: widened(held) for name, held in wanted.items() if name.endswith(".gate.weight")}
                self.assert_same(read_tensors(self.out), wanted)

    def test_stages_and_data_parallel_ranks_have_subfolders(self):
        model, shards = MODELS / "deepseek_v3", self.scratch / "shards"
        for _ in range(2):
            self.reshard("convert", model, "--to", "vllm:tp=2,pp=3,dp=2,ep=4", "-o", shards, "--overwrite")
        folders = [f"dp-{dp}/pp-{pp}" for dp in range(2) for pp in range(3)]
        weights = [f"{folder}/model-rank-{rank}-part-0.safetensors" for folder in folders for rank in range(2)]
        self.assertEqual(sorted(read_files(shards)), ["config.json", *weights, "reshard.json"])
        self.reshard("verify", model, shards)
        self.convert(shards)
        self.assert_same(read_tensors(self.out), read_tensors(model))

        (shards / weights[7]).unlink()
        self.assertIn(weights[7], self.reshard("inspect", shards, status=BAD_INPUT).stderr)
        manifest = shards / "reshard.json"
        manifest.write_text(manifest.read_text().replace('"dp":2', '"dp":5'))
        self.assertIn("does not divide the 12 ranks", self.reshard("inspect", shards, status=BAD_INPUT).stderr)

    def test_dtype_casts_the_weights(self):
        self.convert(LLAMA, "--dtype", "fp32")
        self.assert_same(read_tensors(self.out), {name: widened(held) for name, held in read_tensors(LLAMA).items()})

    def test_dtype_spares_integers_and_the_router_bias(self):
        counter = {"steps": Tensor("I64", [1], bytes(range(8)))}
        model = self.make_variant("model", "deepseek_v3", counter)
        self.convert(model, "--dtype", "bf16")
        self.assert_same(read_tensors(self.out), read_tensors(model))

    def test_exclude_leaves_out_a_value_head_and_says_so(self):
        critic = self.make_variant("critic", "llama", {"v_head.weight": floats(1, 2), "v_head.bias": floats(3)})
        self.assert_refused(critic, to="vllm", mentions=r"v_head\.")
        printed = self.convert(critic, "--exclude", "v_head.*").stdout
        self.assertEqual(printed.splitlines()[1:-1], ["excluded v_head.bias", "excluded v_head.weight"])
        self.assert_same(read_tensors(self.out), read_tensors(LLAMA))

    def test_a_value_head_stays_unless_it_is_excluded(self):
        self.convert(self.make_variant("critic", "llama", {"v_head.bias": floats(3)}), "--rename", "v_head.=score.")
        self.assert_same(read_tensors(self.out), read_tensors(LLAMA) | {"score.bias": floats(3)})

    def test_rename_takes_off_a_prefix(self):
        tensors = {f"policy.{name}": tensor for name, tensor in read_tensors(LLAMA).items()}
        self.convert(self.make_model("wrapped", tensors, read_config(LLAMA)), "--rename", "policy.=")
        self.assert_same(read_tensors(self.out), read_tensors(LLAMA))

    def test_a_selection_that_cannot_be_meant_is_refused(self):
        self.assert_refused(LLAMA, "--exclude", "vhead.*", mentions=r"vhead\.\*")
        self.assert_refused(LLAMA, "--rename", "policy.=", mentions=r"policy\.")
        self.assert_refused(LLAMA, "--exclude", "model.norm.*", mentions=r"model\.norm\.weight")
        self.assert_refused(LLAMA, "--rename", "model.layers.0.=model.layers.1.", mentions="both")


class CompanionsTest(ProgramTest):
    def test_small_files_are_copied_and_other_weights_are_not(self):
        model = self.make_variant("model", "llama")
        small = {"tokenizer.json": b"{}", "tokenizer.model": b"\0\1", "chat_template.jinja": b"{{ x }}"}
        for name, data in (small | {"optimizer.pt": b"state", ".gitattributes": b"*"}).items():
            (model / name).write_bytes(data)
        self.convert(model)
        files = read_files(self.out)
        del files["model.safetensors"]
        self.assertEqual(files, small | {"config.json": (model / "config.json").read_bytes()})

    def test_the_config_names_the_type_written(self):
        for model, key in (("qwen2", "torch_dtype"), ("qwen3", "dtype")):
            for to in ("hf", "vllm:tp=2"):
                with self.subTest(model=model, to=to):
                    source = self.make_variant(model + to, model, config={"dtype": None, key: "bfloat16"})
                    self.convert(source, "--dtype", "fp16", "--overwrite", to=to)
                    self.assertEqual(types_of_weights(self.out), {"F16"})
                    self.assertEqual(read_config(self.out)[key], "float16")

    def test_master_weights_correct_the_config_for_hf_and_follow_it_for_an_engine(self):
        master = self.make_variant("master", "llama", {name: widened(t) for name, t in read_tensors(LLAMA).items()})
        for to, stored, named in (("hf", "F32", "float32"), ("vllm", "BF16", "bfloat16")):
            self.convert(master, "--overwrite", to=to)
            self.assertEqual(types_of_weights(self.out), {stored})
            self.assertEqual(read_config(self.out)["dtype"], named)

    def test_a_config_with_no_type_gains_one(self):
        self.convert(self.make_model("model", {"w": floats(1)}))
        self.assertEqual(read_config(self.out)["torch_dtype"], "float32")

    def test_the_config_claims_no_quantisation_that_the_weights_lack(self):
        self.convert(self.make_variant("model", "llama", config={"quantization_config": {"quant_method": "fp8"}}))
        self.assertNotIn("quantization_config", read_config(self.out))

    def test_quantised_weights_pass_through_and_are_not_cast(self):
        tensors = {"a.weight": Tensor("F8_E4M3", [2], b"\1\2"), "a.weight_scale_inv": floats(0.1)}
        model = self.make_model("model", tensors, {"quantization_config": {"quant_method": "fp8"}})
        self.assert_refused(model, "--dtype", "bf16", mentions="quantised")
        self.convert(model)
        self.assert_same(read_tensors(self.out), tensors)
        self.assertIn("quantization_config", read_config(self.out))

    def test_packed_weights_of_a_known_family_pass_through(self):
        module = "model.layers.0.mlp.up_proj"
        packed = {f"{module}.weight": None, f"{module}.qweight": Tensor("I32", [1, 1], b"abcd")}
        self.assert_refused(self.make_variant("bare", "llama", packed), mentions="up_proj.weight is missing")
        model = self.make_variant("model", "llama", packed, {"quantization_config": {"quant_method": "awq"}})
        self.assert_refused(model, to="vllm", mentions="up_proj")
        self.convert(model)
        self.assert_same(read_tensors(self.out), read_tensors(model))

    def test_an_engine_gets_the_keys_of_transformers_4_as_well(self):
        rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
        model = self.make_variant("model", "qwen3_moe", config={"rope_parameters": rope})
        self.convert(model, to="vllm")
        older = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "num_experts": 6}
        self.assertEqual(read_config(self.out), read_config(model) | older)

    def test_a_config_saved_on_windows_comes_out_as_plain_json(self):
        model = self.make_variant("model", "llama")
        text = json.dumps(read_config(model), indent=2)
        (model / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        self.convert(model)
        self.assertNotIn(b"\r", (self.out / "config.json").read_bytes())
        self.assertEqual(read_config(self.out), json.loads(text))

    def test_config_supplies_a_missing_one(self):
        model = self.make_variant("model", "llama")
        (model / "config.json").unlink()
        self.assert_refused(model, mentions="--config")
        self.convert(model, "--config", LLAMA / "config.json")
        self.assertEqual(read_config(self.out), read_config(LLAMA))


class BadInputTest(ProgramTest):
    def test_no_such_folder(self):
        self.assert_refused(self.scratch / "nowhere", mentions="nowhere")

    def test_a_missing_rank(self):
        model = shutil.copytree(CHECKPOINTS / "mixtral--fsdp2-s3", self.scratch / "model")
        (model / "model_world_size_3_rank_1.pt").unlink()
        self.assert_refused(model, mentions="model_world_size_3_rank_1.pt")

    def test_a_short_file(self):
        path = self.make_variant("model", "llama") / "model.safetensors"
        os.truncate(path, path.stat().st_size - 1)
        self.assert_refused(path.parent, mentions="model.safetensors")

    def test_the_config_of_another_model(self):
        self.assert_refused(LLAMA, "--config", MODELS / "qwen2/config.json", mentions="qwen2/config.json")

    def test_a_layout_that_the_engine_refuses(self):
        self.assert_refused(LLAMA, to="vllm:tp=3", mentions="tp=3")
