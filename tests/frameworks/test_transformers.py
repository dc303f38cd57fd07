"""The real transformers loads what `convert --to hf` writes, and computes what it does from the original."""

import torch
import transformers
from transformers import AutoModelForCausalLM

from support import CHECKPOINTS, MODELS, ProgramTest, floats, read_config, read_tensors, widened

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

ORIGINALS = {folder.name: folder for folder in MODELS.iterdir()} | {"gpt2": CHECKPOINTS / "gpt2--safetensors"}
# No reader can finish this one: its values are partial sums.
UNREADABLE = {"gpt2--fsdp2-s2-partial"}
TOKENS = torch.arange(1, 11).reshape(2, 5)


class TransformersTest(ProgramTest):
    def load(self, folder, dtype):
        model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        self.assertEqual({kind: names for kind, names in report.items() if names}, {}, folder)
        return model.eval()

    def assert_same_logits(self, original, dtype=torch.bfloat16):
        """The output is loaded in the type that its config names, which must be `dtype`."""
        if transformers.__version__.startswith("4.") and "rope_parameters" in read_config(original):
            self.skipTest("transformers 4 misreads the original's config, which is from version 5")
        converted = self.load(self.out, "auto")
        self.assertEqual(converted.dtype, dtype)
        with torch.no_grad():
            got, wanted = converted(TOKENS).logits, self.load(original, dtype)(TOKENS).logits
        self.assertGreater(wanted.float().std(), 0)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def test_every_kind_of_checkpoint(self):
        cases = [(folder, ORIGINALS.get(folder.name.partition("--")[0])) for folder in sorted(CHECKPOINTS.iterdir())]
        cases = [(folder, original) for folder, original in cases if original and folder.name not in UNREADABLE]
        self.assertTrue(cases)
        for folder, original in cases:
            with self.subTest(folder.name):
                self.convert(folder, "--overwrite", "--dtype", "bf16")
                self.assert_same_logits(original)

    def test_every_family_back_from_engine_shards(self):
        for original in sorted(MODELS.iterdir()):
            with self.subTest(original.name):
                shards = self.scratch / original.name
                self.reshard("convert", original, "--to", "vllm:tp=2", "-o", shards)
                self.convert(shards, "--overwrite")
                self.assert_same_logits(original)

    def test_the_config_names_the_type_that_was_asked_for(self):
        # Versions 4 and 5 of transformers wrote one of these configs each.
        for model in ("qwen2", "qwen3"):
            for word, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
                with self.subTest(model=model, dtype=word):
                    self.convert(MODELS / model, "--overwrite", "--dtype", word)
                    self.assert_same_logits(MODELS / model, dtype)

    def test_master_weights_with_a_value_head_become_like_their_base(self):
        base = MODELS / "qwen2"
        tensors = {name: widened(tensor) for name, tensor in read_tensors(base).items()} | {"v_head.bias": floats(1)}
        del tensors["model.norm.weight"]
        trained = self.make_model("trained", tensors, read_config(base) | {"torch_dtype": "float32"})
        self.convert(trained, "--like", base, "--exclude", "v_head.*", "--dropped", "copy")
        self.assert_same_logits(base)

    def test_weights_that_are_no_longer_quantised_load_as_plain_ones(self):
        config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
        self.convert(self.make_variant("trained", "qwen2", config=config))
        self.assert_same_logits(MODELS / "qwen2")
