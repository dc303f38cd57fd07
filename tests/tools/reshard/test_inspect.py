"""`inspect`: format, layout, tensors and completeness."""

import math
import shutil

from support import BAD_INPUT, CHECKPOINTS, MODELS, ProgramTest, floats, read_tensors


class InspectTest(ProgramTest):
    def test_every_format_shows_the_models_tensors(self):
        tensors = read_tensors(MODELS / "mixtral")
        formats = set()
        cases = ("fsdp2-s3", "dcp-s3", "bin-indexed", "megatron-tp2-ep2-etp1", "vllm-tp2")
        for case in cases:
            with self.subTest(case):
                report = self.json_of("inspect", CHECKPOINTS / f"mixtral--{case}")
                self.assertEqual((report["complete"], report["model_type"]), (True, "mixtral"))
                self.assert_same(
                    {tensor["name"]: (tensor["dtype"], tensor["shape"]) for tensor in report["tensors"]},
                    {name: tensor[:2] for name, tensor in tensors.items()},
                )
                self.assertEqual(report["parameters"], sum(math.prod(tensor.shape) for tensor in tensors.values()))
                self.assertEqual(len(report["layout"]["bytes_by_rank"]), report["layout"]["ranks"])
                formats.add(report["format"])
        self.assertEqual(len(formats), len(cases))

    def digest_of(self, model, *options):
        return self.json_of("inspect", model, "--digest", *options)["digest"]

    def test_every_checkpoint_of_the_same_weights_has_one_digest(self):
        digests = set()
        for family in "mixtral", "qwen2", "qwen3_moe":
            digest = self.digest_of(MODELS / family)
            digests.add(digest)
            checkpoints = sorted(CHECKPOINTS.glob(f"{family}--*"))
            self.assertTrue(checkpoints)
            for checkpoint in checkpoints:
                with self.subTest(checkpoint.name):
                    self.assertEqual(self.digest_of(checkpoint, "--compare-replicas"), digest)
        self.assertEqual(len(digests), 3)

    def test_a_digest_is_that_of_version_1_for_good(self):
        self.assertEqual(self.digest_of(MODELS / "llama"), "1:39c2197ac63ac706")

    def test_widening_and_a_live_update_keep_the_digest(self):
        digest = self.digest_of(MODELS / "llama")
        self.convert(MODELS / "llama", "--dtype", "fp32", to="vllm:tp=4")
        self.assertEqual(self.digest_of(self.out), digest)
        live = ("sync", MODELS / "llama", "--from", "fsdp1:shard=3", "--to", "vllm:tp=2")
        self.assertEqual(self.json_of(*live)["digest"], digest)
        self.assertIsNone(self.json_of(*live, "--no-digest")["digest"])

    def test_replicas_that_differ_are_found_on_request(self):
        self.convert(MODELS / "llama", to="vllm:tp=2")
        shard = self.out / "model-rank-1-part-0.safetensors"
        norm, stored = read_tensors(MODELS / "llama")["model.norm.weight"][2], shard.read_bytes()
        self.assertEqual(stored.count(norm), 1)
        shard.write_bytes(stored.replace(norm, bytes([norm[0] ^ 1]) + norm[1:]))
        self.assertTrue(self.json_of("inspect", self.out)["complete"])
        report = self.json_of("inspect", self.out, "--digest", "--compare-replicas", status=BAD_INPUT)
        self.assertRegex(report["problem"], "replicas of model.norm.weight differ.* rank 0 and .* rank 1")
        self.assertIsNone(report["digest"])

    def test_it_shows_how_engine_shards_are_cut(self):
        self.convert(MODELS / "llama", to="vllm:tp=4")
        report = self.json_of("inspect", self.out)
        cuts = {
            tensor["name"]: (tensor["parts"], tensor["cut_axes"], tensor["replicas"]) for tensor in report["tensors"]
        }
        self.assertRegex(report["layout"]["spec"], "^vllm:tp=4")
        self.assertEqual(cuts["model.norm.weight"], (1, [], 4))
        self.assertEqual(cuts["model.layers.0.self_attn.o_proj.weight"], (4, [1], 1))
        self.assertEqual(cuts["model.layers.0.self_attn.k_proj.weight"], (2, [0], 2))
        text = self.reshard("inspect", self.out).stdout
        self.assertRegex(text, r"model\.layers\.\*\.self_attn\.k_proj\.weight .* 2 parts along axis 0, 2 copies")

    def test_a_missing_tensor_is_reported_with_the_rest(self):
        model = self.make_variant("model", "llama", {"model.norm.weight": None})
        report = self.json_of("inspect", model, status=BAD_INPUT)
        self.assertFalse(report["complete"])
        self.assertIn("model.norm.weight", report["problem"])
        self.assertEqual(len(report["tensors"]), len(read_tensors(model)))

    def test_an_unfinished_save_still_gets_an_answer_in_json(self):
        model = shutil.copytree(CHECKPOINTS / "mixtral--fsdp2-s3", self.scratch / "model")
        (model / "model_world_size_3_rank_2.pt").unlink()
        report = self.json_of("inspect", model, status=BAD_INPUT)
        self.assertFalse(report["complete"])
        self.assertIn("rank_2", report["problem"])

    def test_a_value_head_is_unexpected(self):
        report = self.json_of("inspect", self.make_variant("critic", "llama", {"v_head.bias": floats(1)}))
        self.assertEqual((report["complete"], report["unexpected"]), (True, ["v_head.bias"]))

    def test_control_characters_in_a_name_are_spelled_out(self):
        text = self.reshard("inspect", self.make_model("model", {"a\x1b[2Jb": floats(1)})).stdout
        self.assertIn(r"a\x1b[2Jb", text)
