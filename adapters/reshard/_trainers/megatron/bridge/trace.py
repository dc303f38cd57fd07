"""Runs Megatron-Bridge's export on stand-ins for a rank's weights, and reads the pieces from what comes out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from reshard._errors import InputError
from reshard._layout import Buffer, Piece, row_major, whole
from reshard._tracing.contents import Block, Contents
from reshard._tracing.elementwise import ElementwiseRecorder, addend_of
from reshard._tracing.geometry import Region, TooScatteredError
from reshard._trainers.megatron.bridge.export import EMBEDDING, Export, Exported
from reshard._trainers.megatron.inventory import ChunkInventory, is_tied
from reshard._utils.cuda import is_asleep
from reshard._utils.tensors import why_freed

# Norms, biases and scales are far smaller. A copy of every matrix would be a second model.
MOST_COMPUTED_BYTES = 1 << 20
# Sources other than this rank's weights.
_ELSEWHERE, _CHECKPOINT = "another rank", "the checkpoint"


class Computed(NamedTuple):
    """A tensor of the hub that is no view of the weights. It is a buffer of its own, made anew for each update."""

    name: str
    buffer: Buffer
    weights: frozenset[str]


class BridgeTrace:
    """Raises InputError if Bridge cannot export the model at all. What it cannot do for a weight is in `failures`."""

    def __init__(self, inventory: ChunkInventory, config: str, hub_names: Iterable[str] = ()) -> None:
        self._export = export = Export(inventory, config, hub_names)
        self.config = export.config
        self.pieces: dict[str, list[Piece]] = {weight.name: [] for weight in inventory.weights}
        self.aliases: dict[str, str] = {}
        self.computed: list[Computed] = []
        self.altered: dict[str, str] = {}  # Weights whose values Bridge changes, each with how.
        self._recorder = recorder = ElementwiseRecorder()
        stand_ins = {w.name: recorder.stand_in(Contents.of_source(w.name, w.shape, w.dtype)) for w in inventory.weights}
        with torch.inference_mode(False), torch.no_grad(), recorder:
            outputs = export.run(stand_ins, self._elsewhere)
        self.failures = dict(export.failures)

        unused, tied, embeddings = set(export.tasks), is_tied(inventory.chunks[0]), dict[str, str]()
        for output in outputs:
            contents = recorder.contents(output.tensor)
            weights = (contents.sources - {_ELSEWHERE} if contents else set()) or {output.weight}
            unused -= weights
            if tied and output.weight.endswith(EMBEDDING) and output.weight in embeddings:
                self.aliases[output.name] = embeddings[output.weight]
            elif failure := self._add(output, contents, weights):
                self.failures |= dict.fromkeys(weights, failure)
            embeddings.setdefault(output.weight, output.name)
        for name, weight in self._mixed_with_checkpoint(outputs).items():
            self.altered[weight] = "with those of the checkpoint that it has loaded"
            self.failures[weight] = f"it computes {name} with the checkpoint that it has loaded"
        self.failures = dict.fromkeys(sorted(unused), "it exports nothing of it") | self.failures
        del self._recorder

    def compute(self, weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Has Bridge make the tensors of `computed`, from the real weights."""
        needed = {name: weights[name].detach() for one in self.computed for name in one.weights}
        for name, tensor in needed.items():
            if why := why_freed(tensor, tensor.numel()) or (is_asleep(tensor) and "has been unmapped from its GPU"):
                raise InputError(f"{name} {why}")
        with torch.no_grad():
            made = {output.name: output.tensor for output in self._export.run(needed)}
        if missing := [one.name for one in self.computed if one.name not in made]:
            raise InputError(f"Megatron-Bridge no longer exports {missing[0]}: {list(self._export.failures.values())}")
        return [made[one.name].clone(memory_format=torch.contiguous_format) for one in self.computed]

    def _mixed_with_checkpoint(self, outputs: Sequence[Exported]) -> dict[str, str]:
        """Bridge 0.5 folds Gemma 4's norms into matrices, and takes them out again only if it has the checkpoint."""
        recorder = self._recorder
        checkpoint = {
            name: recorder.stand_in(Contents.of_source(_CHECKPOINT, tuple(tensor.shape), tensor.dtype))
            for name, tensor, _ in outputs
        }
        with torch.inference_mode(False), torch.no_grad(), recorder:
            revised = [(output, one) for output in outputs for one in self._export.revised(output, checkpoint)]
        origins = ((output, recorder.contents(tensor)) for output, tensor in revised)
        return {output.name: output.weight for output, origin in origins if origin and _CHECKPOINT in origin.sources}

    def _elsewhere(self, like: torch.Tensor) -> torch.Tensor:
        contents = Contents.of_source(_ELSEWHERE, tuple(like.shape), like.dtype)
        contents.sources |= own.sources if (own := self._recorder.contents(like)) else set()
        return self._recorder.stand_in(contents)

    def _add(self, output: Exported, contents: Contents | None, weights: set[str]) -> str | None:
        """Notes the pieces of one of the hub's tensors, or returns why it has none."""
        name, shape = output.name, tuple(output.tensor.shape)
        blocks = self._blocks_of(output.tensor, contents, weights)
        if blocks is None:
            if contents and _ELSEWHERE in contents.sources:
                return f"it computes {name} from the shards of several ranks"
            return self._add_computed(output, weights, [Region(whole(shape), 0, ())])
        blocks = [block for block in blocks if block.source != _ELSEWHERE]
        if not all(map(_is_view, blocks)):
            changed = (block for block in blocks if block.source and addend_of(block.operations) is None)
            for block in changed:
                self.altered[str(block.source)] = f"by {block.operations[-1][0].overloadpacket.__name__}"
            return self._add_computed(output, weights, [block.region for block in blocks])
        for region, source, _, operations in blocks:
            self.pieces[str(source)].append(Piece(name, shape, *region, addend=addend_of(operations) or 0.0))
        return None

    def _blocks_of(self, tensor: torch.Tensor, contents: Contents | None, weights: set[str]) -> list[Block] | None:
        """Returns None unless the origin of each element is known."""
        if not contents or contents.fallback_reason or not weights.isdisjoint(self._recorder.fallback_reasons):
            return None
        try:
            blocks, is_covered = contents.shown_by(tensor)
        except TooScatteredError:
            return None
        return blocks if is_covered else None

    def _add_computed(self, output: Exported, weights: set[str], own: Sequence[Region]) -> str | None:
        """Bridge makes all of the tensor. But it has zeros for other ranks' shards, so only the `own` part is sent."""
        name, tensor, _ = output
        if tensor.nbytes > MOST_COMPUTED_BYTES:
            return f"it computes {name}, whose {tensor.nbytes} bytes are too many to copy for each update"
        shape, pieces = tuple(tensor.shape), []
        for box, *_ in own:
            sides = list(zip(box, row_major(shape), strict=True))
            offset = sum(side.start * stride for side, stride in sides)
            pieces.append(Piece(name, shape, box, offset, tuple(side.step * stride for side, stride in sides)))
        buffer = Buffer(f"{name} (computed)", tensor.dtype, shape, pieces)
        self.computed.append(Computed(name, buffer, frozenset(weights)))
        return None


def _is_view(block: Block) -> bool:
    """Whether a piece can say it: the weight's own values, which may be widened, or those plus a constant."""
    if block.source is None or (addend := addend_of(block.operations)) is None:
        return False
    if addend and len(block.region.box) > 2:  # The emitter adds only to vectors and matrices.
        return False
    held = block.casts[0]
    is_widened = not addend and held in (torch.bfloat16, torch.float16)
    return set(block.casts) <= ({held, torch.float32} if is_widened else {held})
