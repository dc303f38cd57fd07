"""With a tied head and MTP layers, the last stage has a head that it neither uses nor saves."""

import hub_models
import reshard
from bridged import Parallel, Trainer
from jobs import Job, assert_same_bits, run


def test_the_unused_head_is_not_sent(tmp_path, address):
    model = hub_models.MODELS["qwen3_5"]
    published = hub_models.write(model._replace(config=model.config | dict(tie_word_embeddings=True)), tmp_path)

    def train(rank):
        trainer = Trainer(tmp_path, Parallel(pp=2))
        if rank == 1:
            trainer.chunks[0].get_parameter("module.language_model.output_layer.weight").data.zero_()
        with reshard.Sender(trainer.chunks, address, config=tmp_path / "config.json") as sender:
            sender.send(1)

    def receive(rank):
        with reshard.TensorReceiver(address) as receiver:
            return {name: tensor.clone() for group in receiver.receive() for name, tensor in group}

    _, (received,) = run(Job(train, 2), Job(receive, distributed=False), seconds=300)
    assert_same_bits(received, published)
