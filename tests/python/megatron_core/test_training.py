"""After each optimizer step, a receiver holds what a gather of Megatron's shards gives."""

import pytest
import torch
import transformers
from safetensors.torch import load, save

import reshard
from cpu_training import TOKENS, Trainer, model_folder, ranks_of, read_config, read_weights
from jobs import Job, assert_same_bits, run
from reshard._trainers.megatron.data_parallel import DataParallel

STEPS = 3


def train_and_compare(address, model, spec, **settings):
    """The receiver is another job. Returns the tensors that it got last."""
    theirs, ours = torch.multiprocessing.Pipe()

    def train(rank):
        trainer = Trainer(model, spec, **settings)
        sender = reshard.Sender(trainer.chunks, address, config=model_folder(model))
        before = None
        for step in range(STEPS):
            trainer.step()
            sender.send(step)
            wanted = trainer.gather()
            if rank == 0:
                assert_same_bits(trainer.as_megatron(load(ours.recv_bytes()), wanted), wanted)
                changed = [name for name in wanted if before is None or not torch.equal(wanted[name], before[name])]
                assert len(changed) > len(wanted) / 2
                before = wanted
        sender.close()

    def receive(_):
        receiver = reshard.TensorReceiver(address)
        for _ in range(STEPS):
            hub = {name: tensor.clone() for group in receiver.receive() for name, tensor in group}
            theirs.send_bytes(save(hub))
        return hub

    return run(Job(train, ranks_of(spec)), Job(receive, distributed=False))[1][0]


@pytest.mark.parametrize(
    ("model", "spec", "settings"),
    [
        ("llama", "tp=4", {}),  # Cuts within a query group, biases, and a rank with little but padding.
        ("qwen2", "pp=2,vpp=2", {}),  # A tied head's copy.
        ("qwen3", "pp=3,first=1,last=2", {"dtype": torch.float32}),
        ("mistral", "tp=2,dp=2", {"distributed": True}),
        ("mixtral", "dp=4,ep=2,etp=2", {"distributed": True, "overlap": True}),
        ("qwen2_moe", "tp=2,ep=2,etp=1", {}),
        ("qwen3_moe", "dp=2,ep=2", {}),
        ("deepseek_v3", "tp=2,ep=2,etp=1", {}),
        ("glm4_moe", "pp=2", {}),
    ],
)
def test_every_step_arrives(address, model, spec, settings):
    hub = train_and_compare(address, model, spec, **settings)
    assert {name: tensor.shape for name, tensor in hub.items()} == {
        name: tensor.shape for name, tensor in read_weights(model).items()
    }


@pytest.mark.parametrize(("model", "spec"), [("deepseek_v3_lite", "tp=2,pp=2,last=1"), ("glm4_moe", "tp=1")])
def test_an_mtp_layer_arrives_with_the_hubs_copies(address, model, spec):
    hub = train_and_compare(address, model, spec, mtp_num_layers=1)
    layer = f"model.layers.{read_config(model)['num_hidden_layers']}"
    assert torch.equal(hub[f"{layer}.embed_tokens.weight"], hub["model.embed_tokens.weight"])
    assert torch.equal(hub[f"{layer}.shared_head.head.weight"], hub["lm_head.weight"])


def test_without_finishing_the_gather_stale_weights_would_arrive(address, monkeypatch):
    monkeypatch.setattr(DataParallel, "finish_gather", lambda _: None)
    with pytest.raises(AssertionError, match=r"in assert_same_bits\n +assert torch.equal"):
        train_and_compare(address, "mistral", "dp=2", distributed=True, overlap=True)


@pytest.mark.parametrize(("model", "spec"), [("qwen2", "tp=2"), ("deepseek_v3", "dp=2,ep=2")])
def test_transformers_supplies_the_config_and_then_computes_megatrons_logits(address, model, spec):
    config = transformers.AutoConfig.from_pretrained(model_folder(model))
    engines_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config._experts_implementation = "eager"
    tokens = torch.arange(TOKENS)[None] * 7

    def train(_):
        trainer = Trainer(model, spec, dtype=torch.float32)
        sender = reshard.Sender(trainer.chunks[0], address)
        logits = []
        for step in range(2):
            trainer.step()
            sender.send(step)
            logits.append(trainer.logits(tokens))
        return logits

    def serve(_):
        engine = engines_class(config).eval()
        receiver = reshard.Receiver(engine, address)
        with torch.no_grad():
            return [engine(tokens).logits for _ in range(2) if receiver.receive()]

    (wanted, _), (got,) = run(Job(train, 2), Job(serve, distributed=False))
    assert not torch.allclose(*wanted, atol=1e-2)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
