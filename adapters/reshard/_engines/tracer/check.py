"""Shows that a plan is right, by running the engine's loader on real tensors.

The tensors are random, and made where they are used, so nothing travels and no mistake hides behind equal values. They
are loaded into scratch memory, a layer at a time. The digest then shows that an update has followed the plan.
"""

import math
from collections.abc import Iterator

import torch

from reshard import Piece, TensorInfo
from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.plan import CheckUnit, LoadPlan, index_of
from reshard._engines.tracer.weights import Snapshot, Weight, names_of, tensors_of
from reshard._errors import InputError, some_of
from reshard._tracing.operators import DataFlow
from reshard._transfer.whole_tensors import CASTABLE

_PERIOD = 65521  # The random values repeat, which is quick. It is a prime, so that no shift by rows or heads hides.


def check(adapter: ModelAdapter, plan: LoadPlan) -> None:
    """Raises InputError unless the loader does just what the plan does."""
    flow = DataFlow()
    wrong = [name for unit in plan.units for name in _check_unit(adapter, plan, unit, flow)]
    wrong += _outputs(flow, names_of(adapter.model))
    if wrong:
        raise InputError(
            f"the check failed: in a sharded update, {some_of(sorted(set(wrong)))} got other bits than from the "
            "engine's loader; use whole-tensor updates (level=2) for this model"
        )


def _check_unit(adapter: ModelAdapter, plan: LoadPlan, unit: CheckUnit, flow: DataFlow) -> list[str]:
    device = adapter.device()
    modules = {module: name for layer in unit.layers for module, name in layer.modules.items()}
    snapshot = Snapshot(modules)

    def scratch(weight: Weight) -> torch.Tensor:
        data = torch.zeros(weight.form.shape, dtype=weight.form.dtype, device=device)
        if weight in unit.buffers:
            # Nothing may match by being left alone. But a buffer of only zeros may come with another unit's tensor.
            _bytes_of(data).fill_(0xFF if unit.buffers[weight].pieces else 0)
            for box in plan.padding.get(weight, ()):
                data[index_of(box)].zero_()
        elif not weight.form.is_meta:
            data.copy_(weight.form.data)
        return data

    try:
        with torch.inference_mode(False):  # A loader may write from other threads, which are not in that mode.
            installed = dict(pair for layer in unit.layers for pair in layer.install(scratch).items())
            expected = {weight: torch.zeros_like(installed[weight].data) for weight in unit.buffers}
        flow.add_inputs([*installed.values(), *expected.values()])
        with flow:
            adapter.load_weights(_random_tensors(plan, unit, expected, device, flow))
        wrong = [
            weight.name
            for weight, data in expected.items()
            if not torch.equal(_bytes_of(getattr(*weight.holders[0]).data), _bytes_of(data))
        ]
        return wrong + _outputs(flow, modules)
    finally:
        snapshot.restore()


def _random_tensors(
    plan: LoadPlan, unit: CheckUnit, expected: dict[Weight, torch.Tensor], device: torch.device, flow: DataFlow
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors of `unit`. Each is also put into `expected`, as an update would put it."""
    places: dict[str, list[tuple[torch.Tensor, Piece]]] = {}
    for weight, buffer in unit.buffers.items():
        for piece in buffer.pieces:
            places.setdefault(piece.name, []).append((expected[weight], piece))
    seeds = {offered: seed for seed, offered in enumerate(unit.tensors.values())}  # Tied tensors are equal.
    for name, offered in unit.tensors.items():
        tensor = _random(plan.offer.tensors[offered], seeds[offered], device)
        flow.add_inputs([tensor])
        for data, piece in places.get(offered, ()):
            part = tensor[index_of(piece.box)]
            data.as_strided(part.shape, piece.strides, piece.offset).copy_(part)
        yield name, tensor


@torch.inference_mode(False)
def _random(info: TensorInfo, seed: int, device: torch.device) -> torch.Tensor:
    count, generator = math.prod(info.shape), torch.Generator().manual_seed(seed)
    period = torch.empty(min(count, _PERIOD), dtype=info.dtype, device="cpu")
    if info.dtype in CASTABLE:
        period.uniform_(-4, 4, generator=generator)
    else:  # Bytes below 120 make a finite number of any type.
        _bytes_of(period).random_(0, 2 if info.dtype == torch.bool else 120, generator=generator)
    return period.to(device).repeat(-(-count // _PERIOD))[:count].view(info.shape)


def _outputs(flow: DataFlow, modules: dict[torch.nn.Module, str]) -> list[str]:
    """Lists the model's own tensors that the loader has written from the random ones. No update would."""
    tensors = tensors_of(modules)
    return [f"{modules[module]}.{name}".lstrip(".") for module, name, tensor in tensors if flow.is_output(tensor)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
