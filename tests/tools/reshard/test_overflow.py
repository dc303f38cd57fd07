"""A cast may round a weight, but never make it infinite."""

import math
import struct

from support import BAD_INPUT, DIFFERENT, MODELS, ProgramTest, Tensor, floats, read_tensors

NAME = "model.layers.1.mlp.down_proj.weight"


class OverflowTest(ProgramTest):
    def test_it_is_refused_with_the_element(self):
        tensor = read_tensors(MODELS / "llama")[NAME]
        self.assertEqual(tensor.dtype, "BF16")
        last = f"{NAME}[{tensor.shape[0] - 1}, {tensor.shape[1] - 1}] is too large for F16"
        model = self.make_variant("model", "llama", {NAME: tensor._replace(data=tensor.data[:-2] + b"\xc3\x47")})
        for words in (
            ("convert", "--to", "hf"),
            ("convert", "--to", "vllm:tp=2"),
            ("sync", "--to", "vllm:tp=2", "--from", "fsdp1:shard=3"),
            ("sync", "--to", "hf", "--from", "megatron:tp=2", "--deliver", "tensors", "--no-digest"),
        ):
            with self.subTest(words):
                done = self.reshard(*words, model, "--dtype", "fp16", "-o", self.out, status=BAD_INPUT)
                self.assertIn(last, done.stderr)
                self.assert_no_output()

    def test_the_type_may_come_from_a_base_model(self):
        base = self.make_model("base", {"w": Tensor("BF16", [2], bytes(4))})
        self.assert_refused(
            self.make_model("run", {"w": floats(1, -3.4e38)}), "--like", base, mentions=r"w\[1\].* BF16"
        )

    def test_what_was_not_finite_passes_and_so_does_what_rounds_to_the_largest(self):
        self.convert(self.make_model("model", {"w": floats(math.inf, -math.inf, 65519, math.nan)}), "--dtype", "fp16")
        *numbers, last = struct.unpack("<4e", read_tensors(self.out)["w"].data)
        self.assertEqual((numbers, math.isnan(last)), ([math.inf, -math.inf, 65504], True))

    def test_verify_does_not_call_it_rounding(self):
        for dtype, value, infinity in ("F16", 1e5, b"\0\x7c"), ("BF16", -3.4e38, b"\x80\xff"):
            wide = self.make_model(f"wide-{dtype}", {"w": floats(value)})
            narrow = self.make_model(dtype, {"w": Tensor(dtype, [1], infinity)})
            for pair in (wide, narrow), (narrow, wide):
                (tensor,) = self.json_of("verify", *pair, "--rtol", 1, status=DIFFERENT)["tensors"]
                self.assertEqual((tensor["status"], tensor["rounded"]), ("different", False))
