"""A user's file alone adds a family."""

import json
import re

from family_files import HEADER, FamilyTest, ours
from support import BAD_INPUT, CHECKPOINTS, MODELS, ROOT, Tensor, read_tensors

BUILT_IN = ROOT / "backends/models/families"
PHI3 = (ROOT / "examples/own_family/phi3.json").read_text()


def as_phi3(tensors):
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".bias")}
    for fused, parts in ("qkv_proj", ["q_proj", "k_proj", "v_proj"]), ("gate_up_proj", ["gate_proj", "up_proj"]):
        for name in [name for name in tensors if parts[0] in name]:
            joined = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            shape = [sum(tensor.shape[0] for tensor in joined), joined[0].shape[1]]
            tensors[name.replace(parts[0], fused)] = Tensor("BF16", shape, b"".join(tensor.data for tensor in joined))
    return tensors


class UsersFamilyTest(FamilyTest):
    def test_phi3_comes_from_what_megatron_saved(self):
        """In Megatron it is Qwen2 without the biases."""
        config = self.config_of("qwen2", model_type="phi3", architectures=["Phi3ForCausalLM"])
        words = ("--config", config, "--exclude", "*.bias")
        self.assert_refused(CHECKPOINTS / "qwen2--megatron-dist-tp2", *words, mentions="'phi3'.*RESHARD_FAMILIES")
        wanted = as_phi3(read_tensors(MODELS / "qwen2"))
        for checkpoint in "qwen2--megatron-dist-tp2", "qwen2--megatron-pp2-vpp2":
            self.convert(CHECKPOINTS / checkpoint, *words, "--overwrite", **self.listing(PHI3))
            self.assert_same(read_tensors(self.out), wanted)
        again = self.scratch / "again"
        self.reshard("sync", self.out, "--from", "megatron:tp=4", "--to", "hf", "-o", again, **self.listing(PHI3))
        self.assert_same(read_tensors(again), wanted)

    def test_the_manuals_example(self):
        example = re.search(r"```json\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.DOTALL)[1]
        biases = {name: None for name in read_tensors(MODELS / "llama") if name.endswith("o_proj.bias")}
        config = {"model_type": "seed_oss", "architectures": ["SeedOssForCausalLM"], "attention_out_bias": False}
        self.convert(self.make_variant("without", "llama", biases, config), **self.listing(example))
        biased = self.make_variant("with", "llama", config=config)
        refused = self.reshard("inspect", biased, status=BAD_INPUT, **self.listing(example))
        self.assertIn("o_proj.bias is stored, but", refused.stderr)

    def test_every_built_in_file_can_be_copied(self):
        """Only users' files are searched for names that nothing uses."""
        self.plan(ours(), *(path.read_text() for path in sorted(BUILT_IN.glob("*.json"))))

    def test_each_expert_has_its_own_view(self):
        """The first expert's views serve for the others only if nothing in them depends on its number."""
        family = json.loads((BUILT_IN / "mixtral.json").read_text())
        family["blocks"]["mlp"][1]["view"] = "['w3.weight', 'w1.weight'] if expert == 2 else ['w1.weight', 'w3.weight']"
        self.convert(CHECKPOINTS / "mixtral--megatron-tp2-ep2-etp1", **self.listing(family))
        swap = {"2.w1": "2.w3", "2.w3": "2.w1"}
        hub = read_tensors(MODELS / "mixtral")
        wanted = {re.sub(r"2\.w[13]", lambda found: swap[found[0]], name): tensor for name, tensor in hub.items()}
        self.assert_same(read_tensors(self.out), wanted)

    def test_a_library_serves_later_files(self):
        library = HEADER | {"library": "no_norms", "blocks": {"norms": []}}
        planned = [self.plan(library, ours(include=names)).stdout.split()[0] for names in ([], ["no_norms"])]
        self.assertEqual(int(planned[0]) - int(planned[1]), 2 * 4)

    def test_only_a_new_name_inherits_the_engines(self):
        for engine in "vllm", "sglang":
            self.plan(ours(about="The same."), to=engine, mlp_bias=False)
            self.plan(ours(let={"o_bias": False}, **{engine: {}}), to=engine, mlp_bias=False)
            for change in {"let": {"o_bias": False}}, {"architecture": "Other"}, {"include": ["mixture"]}:
                error = self.refusal(ours(**change), to=engine, num_experts=0)
                self.assertIn(
                    f"holds a ours model; convert to hf, which it loads, or describe it under '{engine}'", error
                )

    def test_engines_get_the_keys_that_the_family_gives(self):
        family = ours(vllm={"let": {"no_place_for": "[]"}}, engine_config={"a": "2 * layers", "b": "'x'", "c": 1})
        model = self.make_variant("model", "llama", config={"model_type": "ours", "c": 5})
        self.convert(model, to="vllm", **self.listing(family))
        written = json.loads((self.out / "config.json").read_text())
        self.assertEqual([written[key] for key in "abc"], [8, "x", 5])

    def test_a_config_without_a_model_type_means_the_built_in_family(self):
        self.plan(ours(model_type="a_namesake", blocks={"model": []}), model_type=None)
