"""Whole tensors, under the names and shapes that transformers itself saves."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Conv3dToLinear, WeightConverter

import reshard
from jobs import Job, assert_same_bits, end_the_interpreter, run
from models import build, gathered, shard, steps
from reshard._transfer.result_slot import ResultSlot
from toys import Rows, failure_of, module, weights


def take_all(receiver):
    return [{name: tensor.clone() for name, tensor in group} for group in receiver.receive()]


def joined(groups):
    return {name: tensor for group in groups for name, tensor in group.items()}


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt2"])
def test_groups_equal_the_checkpoint_after_each_step(family, address, tmp_path):
    def trainer(rank):
        model = shard(build(family))
        with reshard.Sender(model, address) as sender:
            for version in steps(model, 2):
                sender.send(version)
                plain = build(family)
                plain.load_state_dict(gathered(model))
                if rank == 0:
                    plain.save_pretrained(tmp_path / str(version))
                torch.distributed.barrier()

    def engine(rank):
        options = reshard.Options(group_bytes=2048)
        with reshard.TensorReceiver(address, rank=rank, world_size=2, options=options) as receiver:
            updates = [take_all(receiver) for _ in range(2)]
            assert receiver.version == receiver.report.version == 2
        return updates

    _, engines = run(Job(trainer, 3), Job(engine, 2, distributed=False))
    for updates in engines:
        for version, groups in enumerate(updates, 1):
            assert_same_bits(joined(groups), load_file(tmp_path / str(version) / "model.safetensors"))
            assert len(groups) > 5
            for group in groups:
                fused = [name for name in group if ".q_a_proj." in name or ".kv_a_proj_with_mqa." in name]
                assert len(fused) % 2 == 0
                assert len(group) == 1 or fused or sum(tensor.nbytes for tensor in group.values()) <= 2048


VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 16}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 33}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        # Renamed in memory, by the class's name, which FSDP2 changes.
        (transformers.Qwen2_5_VLForConditionalGeneration, {"text_config": TEXT, "vision_config": VISION}),
        # Stacked on the hub too, but transposed, which transformers does not undo when it saves.
        (transformers.Qwen3VLMoeForConditionalGeneration, {"text_config": TEXT | EXPERTS, "vision_config": VISION}),
        (transformers.PhimoeForCausalLM, TEXT | {"intermediate_size": 6, "num_local_experts": 3}),
    ],
    ids=["qwen2.5-vl", "qwen3-vl-moe", "phimoe"],
)
def test_names_of_families_outside_our_table(kind, settings, tmp_path):
    def both(rank):
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings))
        model.save_pretrained(tmp_path / str(rank))
        sender = reshard.Sender(fully_shard(model), "127.0.0.1:0")
        receiver = reshard.TensorReceiver(sender.address, rank=rank, world_size=2)
        sending = sender.send(1, blocking=False)
        wanted = load_file(tmp_path / "0" / "model.safetensors")
        wanted |= {name: tensor.mT for name, tensor in wanted.items() if ".experts." in name and tensor.ndim == 3}
        assert_same_bits(joined(take_all(receiver)), wanted)
        sending.result()

    run(Job(both, 2))


def test_a_tensor_that_transformers_computes_goes_only_to_the_same_model(address):
    def both(rank):
        converter = WeightConverter("q_proj.weight", "q_proj.weight", [Conv3dToLinear(1, (1, 1, 1))])
        register_checkpoint_conversion_mapping("gemma", [converter])
        trainer, engine = build("gemma"), build("gemma", 1)
        with reshard.Sender(trainer, address) as sender:
            with reshard.Receiver(engine, address):
                sender.send(1)
            assert_same_bits(engine.state_dict(), trainer.state_dict())
            _receiver = reshard.TensorReceiver(address)
            assert "q_proj.weight (as transformers holds it) cannot be handed" in failure_of(sender.connect)

    run(Job(both, distributed=False))


def test_groups_are_aligned_cast_and_safe_to_keep(address):
    def both(rank):
        wanted = {"odd": torch.ones(3, dtype=torch.float16), "bias": weights(1)[0] + 2**-10, "matrix": weights(1)}
        with reshard.Sender(module(**wanted), address) as sender:
            receiver = reshard.TensorReceiver(address, dtype=torch.bfloat16)
            for version in range(2):
                sender.send(version, blocking=False)
                with torch.inference_mode():
                    for group in receiver.receive():
                        assert_same_bits(dict(group), wanted | {"matrix": weights(1).bfloat16()})
                        assert [t.data_ptr() - group.flat.data_ptr() for _, t in group] == list(group.offsets)
                        assert all(tensor.data_ptr() % 64 == 0 for _, tensor in group)
                        # What a loader does to a view must not show in the next update.
                        group[-1][1].t_()
        assert torch.equal(group[0][1], wanted["odd"])

    run(Job(both, distributed=False))


def test_leaving_the_loop_fails_the_update_everywhere(address):
    def trainer(rank):
        with reshard.Sender(Rows(), address) as sender:
            assert "left the loop" in failure_of(lambda: sender.send(1))
            sender.send(2)

    def engine(rank):
        receiver = reshard.TensorReceiver(address)
        with pytest.raises(ZeroDivisionError):
            for _ in receiver.receive():
                raise ZeroDivisionError
        assert receiver.version is receiver.report is None
        assert_same_bits(joined(take_all(receiver)), {"w": weights(2)})

    run(Job(trainer), Job(engine), seconds=30)


def test_one_thread_cannot_block_in_send_and_take_groups(address):
    def both(rank):
        sender, _receiver = reshard.Sender(Rows(), address), reshard.TensorReceiver(address)
        assert "use send(blocking=False)" in failure_of(lambda: sender.send(1))

    run(Job(both, distributed=False), seconds=30)


def pairs_of(receiver):
    """As load_weights takes them. If it raises, its traceback keeps this generator, and so the loop, alive."""
    return (pair for group in receiver.receive() for pair in group)


@pytest.mark.parametrize("then", ["close", "receive", "exit"])
def test_a_loop_that_is_left_but_kept_alive_holds_nobody_up(then, address):
    def trainer(rank):
        with reshard.Sender(Rows(), address) as sender:
            assert "rank 0" in failure_of(lambda: sender.send(1))
            if then == "receive":
                sender.send(2)

    def engine(rank):
        receiver = reshard.TensorReceiver(address)
        sys.last_value = pairs_of(receiver)
        next(sys.last_value)
        if then == "receive":
            assert_same_bits(dict(pairs_of(receiver)), {"w": weights(2)})
        elif then == "close":
            receiver.close()
        else:
            end_the_interpreter()

    run(Job(trainer, distributed=False), Job(engine, distributed=False), seconds=30)


def test_a_signal_handler_can_end_the_wait_for_groups(address):
    def engine(rank):
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(SystemExit):
            take_all(reshard.TensorReceiver(address))

    run(Job(engine, distributed=False), seconds=30)


@pytest.mark.parametrize("delay", [0, 0.02])
def test_groups_are_taken_on_a_thread_of_their_own(delay, address):
    def both(rank):
        # On a busy machine, a whole update can pass before the loop's thread has asked for its outcome.
        collect = ResultSlot.collect
        ResultSlot.collect = lambda result_slot: time.sleep(delay) or collect(result_slot)
        sender, receiver = reshard.Sender(Rows(), address), reshard.TensorReceiver(address)
        sender.send(0, blocking=False)
        with ThreadPoolExecutor(1) as engine:
            engine.submit(take_all, receiver).result()
            taken = engine.submit(lambda: [joined(take_all(receiver)) for _ in range(20)])
            for version in range(1, 21):
                sender.send(version)
            for version, tensors in enumerate(taken.result(), 1):
                assert_same_bits(tensors, {"w": weights(version)})

    run(Job(both, distributed=False), seconds=30)


def test_closing_before_the_loop_fails_the_update(address):
    def both(rank):
        sender, receiver = reshard.Sender(Rows(), address), reshard.TensorReceiver(address)
        sending = sender.send(1, blocking=False)
        receiver.close()
        assert "closed" in failure_of(sending.result)

    run(Job(both, distributed=False), seconds=30)
