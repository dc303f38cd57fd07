"""Block FP8 in the commands that need no weights. tests/python/trainers compares the bytes with PyTorch's."""

import json

from support import BAD_INPUT, ProgramTest
from test_live import MPIEXEC, mpirun

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "vocab_size": 64, "num_hidden_layers": 2}
CONFIG = SIZES | {"model_type": "qwen3", "num_attention_heads": 2, "num_key_value_heads": 1}
FP8 = ("--dtype", "fp8-block")


class Fp8Test(ProgramTest):
    def setUp(self):
        super().setUp()
        self.config = self.scratch / "config.json"
        self.config.write_text(json.dumps(CONFIG))

    def test_bench_finds_what_it_expects(self):
        for words in [
            ("--from", "fsdp2:shard=3", "--to", "vllm:tp=2"),
            ("--from", "fsdp1:shard=5", "--to", "sglang:tp=2", "--master-dtype", "fp32", "--power-of-two-scales"),
            ("--from", "megatron:tp=2,pp=2", "--to", "hf", "--deliver", "tensors"),
        ]:
            with self.subTest(words):
                launcher = mpirun(2) if MPIEXEC else ()
                figures = self.json_of("bench", self.config, *words, *FP8, "--updates", 2, launcher=launcher)
                self.assertEqual(figures["tensors"], 3 + 2 * (4 + 2 * 7))

    def test_plan_counts_a_byte_for_a_weight_and_four_for_a_block(self):
        pair = ("--from", "fsdp2:shard=3", "--to", "hf")
        weights = 2 * 128 * (2 * 256 + 2 * 128 + 3 * 256)
        plain, quantised = (self.json_of("plan", self.config, *pair, *words)["bytes_moved"] for words in ((), FP8))
        self.assertEqual(plain - quantised, weights - 4 * weights // 128**2)

    def test_plan_refuses_a_split_block_and_a_trainer(self):
        self.config.write_text(json.dumps(CONFIG | {"head_dim": 64}))
        for to, words in ("vllm:tp=2", "split a block of FP8: it cuts .*q_proj"), ("fsdp2", "only hf and engines"):
            done = self.reshard("plan", self.config, "--from", "hf", "--to", to, *FP8, status=BAD_INPUT)
            self.assertRegex(done.stderr, words)
