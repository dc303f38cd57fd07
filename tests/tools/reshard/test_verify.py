"""`verify`: its verdict, where it says a difference lies, and its statistics."""

import math
import shutil

from support import BAD_INPUT, CHECKPOINTS, DIFFERENT, MODELS, ProgramTest, floats, read_tensors

LLAMA = MODELS / "llama"


class VerifyTest(ProgramTest):
    def pair(self, first, second):
        return self.make_model("first", first), self.make_model("second", second)

    def damage_shard(self, rank, buffer, element):
        """Changes an element of a BF16 buffer in the engine shards at `self.out`."""
        path = self.out / f"model-rank-{rank}-part-0.safetensors"
        data = read_tensors(self.out, path.name)[buffer].data
        contents = bytearray(path.read_bytes())
        contents[contents.index(data) + 2 * element % len(data)] ^= 0x40
        path.write_bytes(contents)

    def test_the_same_weights_in_any_two_layouts(self):
        for first, second in (("fsdp1-s3", "vllm-tp2"), ("dcp-s3", "megatron-tp2-ep2-etp1")):
            done = self.reshard("verify", CHECKPOINTS / f"mixtral--{first}", CHECKPOINTS / f"mixtral--{second}")
            self.assertIn(f"\nsame: all {len(read_tensors(MODELS / 'mixtral'))} tensors are equal\n", done.stdout)

    def test_a_changed_element_is_traced_to_its_tensor_rank_and_index(self):
        name = "model.layers.1.mlp.down_proj.weight"
        self.convert(LLAMA, to="vllm:tp=2")
        width = read_tensors(LLAMA)[name].shape[1] // 2
        self.damage_shard(1, name, 2 * width + 3)

        report = self.json_of("verify", LLAMA, self.out, status=DIFFERENT)
        (tensor,) = (tensor for tensor in report["tensors"] if tensor["status"] != "same")
        found = tensor["mismatch"]
        self.assertEqual((report["same"], tensor["name"]), (False, name))
        self.assertEqual((found["elements"], found["index"], found["second"]["ranks"]), (1, [2, width + 3], [1]))
        text = self.reshard("verify", LLAMA, self.out, status=DIFFERENT).stdout
        self.assertRegex(text, rf"(?s){name}.*\[2, {width + 3}\].*model-rank-1-part-0")

    def test_every_replica_is_read(self):
        self.convert(LLAMA, to="vllm:tp=4")
        self.damage_shard(3, "model.norm.weight", 0)
        for folders in ((LLAMA, self.out), (self.out, LLAMA)):
            self.assertRegex(self.reshard("verify", *folders, status=DIFFERENT).stdout, "(?s)model.norm.weight.*rank 3")

    def test_an_engines_padding_must_be_zero(self):
        self.convert(LLAMA, to="vllm:tp=2")
        self.damage_shard(1, "lm_head.weight", -1)
        (padding,) = self.json_of("verify", LLAMA, self.out, status=DIFFERENT)["nonzero_padding"]
        self.assertEqual((padding["rank"], padding["buffer"]), (1, "lm_head.weight"))

    def test_error_statistics(self):
        folders = self.pair({"w": floats(1, 2, 8, 0)}, {"w": floats(1, 4, 5, 0)})
        (tensor,) = self.json_of("verify", *folders, status=DIFFERENT)["tensors"]
        self.assertEqual((tensor["max_abs_error"], tensor["max_rel_error"]), (3, 0.5))
        self.assertAlmostEqual(tensor["rms_error"], math.sqrt((4 + 9) / 4))

    def test_tolerances(self):
        folders = self.pair({"w": floats(1, 100)}, {"w": floats(1.5, 102)})
        for words in (("--atol", 2), ("--rtol", 0.34), ("--atol", 0.5, "--rtol", 0.02)):
            self.assertEqual(self.json_of("verify", *folders, *words)["tensors"][0]["status"], "close")
        for words in (("--atol", 1.9), ("--rtol", 0.3)):
            self.reshard("verify", *folders, *words, status=DIFFERENT)

    def test_nan_agrees_only_with_nan(self):
        folders = self.pair({"a": floats(math.nan), "b": floats(math.nan)}, {"a": floats(math.nan), "b": floats(1)})
        report = self.json_of("verify", *folders, "--atol", 1e30, status=DIFFERENT)
        self.assertEqual([tensor["status"] for tensor in report["tensors"]], ["same", "different"])

    def test_a_wider_type_is_the_same_and_a_rounding_is_called_one(self):
        self.convert(LLAMA, "--dtype", "fp32")
        self.reshard("verify", LLAMA, self.out)
        master = self.make_model("master", {"w": floats(0.1, 0.2)})
        self.convert(master, "--dtype", "bf16", "--overwrite")
        self.assertIn("only by a cast", self.reshard("verify", master, self.out, status=DIFFERENT).stdout)
        self.reshard("verify", master, self.out, "--rtol", 0.004)

    def test_missing_and_misshapen_tensors_are_differences(self):
        folders = self.pair({"a": floats(1), "b": floats(1)}, {"a": floats(1, 2), "c": floats(1)})
        report = self.json_of("verify", *folders, status=DIFFERENT)
        statuses = {tensor["name"]: tensor["status"] for tensor in report["tensors"]}
        self.assertEqual(statuses, {"a": "misshapen", "b": "missing", "c": "missing"})

    def test_it_takes_the_selection_that_convert_took(self):
        folders = self.pair({"old.w": floats(1), "v_head.w": floats(2)}, {"new.w": floats(1)})
        self.reshard("verify", *folders, "--exclude", "v_head.*", "--rename", "old.=new.")
        self.assertIn("vhead", self.reshard("verify", *folders, "--exclude", "vhead.*", status=BAD_INPUT).stderr)

    def test_a_damaged_checkpoint_is_bad_input_rather_than_a_difference(self):
        shards = shutil.copytree(CHECKPOINTS / "mixtral--vllm-tp2", self.scratch / "shards")
        (shards / "model-rank-1-part-0.safetensors").unlink()
        self.assertIn("model-rank-1", self.reshard("verify", MODELS / "mixtral", shards, status=BAD_INPUT).stderr)

    def test_a_terminal_shows_progress(self):
        self.assertIn("100%", self.on_terminal("verify", LLAMA, LLAMA))
