"""Follows a loader's PyTorch operations on meta tensors, and keeps them away from real ones."""

import gc
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from reshard._errors import InputError
from reshard._layout import whole
from reshard._tracing.contents import Block, Contents
from reshard._tracing.geometry import MAX_BOXES, Region, TooScatteredError
from reshard._tracing.operators import Operator, OperatorMode, on_meta, runs_in, tensors_in, written_by

aten = torch.ops.aten

SCATTERED = f"the loader scatters it in more than {MAX_BOXES} parts"
READ = "the loader reads its values"
KEPT = "the loader keeps it, or what it derives from it, outside the parameters"
SIDE_EFFECT = "the loader also writes outside the parameters"


class UntraceableError(Exception):
    """The loader cannot go on without values."""


class Recorder(OperatorMode):
    """Views of meta tensors need no help: the storage and strides of each say what it shows. So only operations that
    make or write a storage are followed, in a `Contents` for each."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.last_taken: str | None = None  # The tensor that the loader last took from its iterator.
        self.has_taken_all = False  # It has asked for one more than there are.
        self.fallback_reasons: dict[str, str] = {}  # Tensors that must go whole, wherever they went.
        self.load_together: set[tuple[str, str]] = set()  # Tensors that the loader has to see in one call.
        self.has_side_effects = False  # Each call writes a real tensor, whatever it is given.
        self.reads: set[tuple[Contents, str | None]] = set()  # Of parameters, each with the tensor then being loaded.
        self._contents: dict[torch.UntypedStorage, Contents] = {}
        self._scratch: set[torch.UntypedStorage] = set()  # Real memory that the loader itself allocated.

    def stand_in(self, contents: Contents) -> torch.Tensor:
        tensor = torch.empty(contents.shape, dtype=contents.dtype, device="meta")
        self._contents[tensor.untyped_storage()] = contents
        return tensor

    def contents(self, tensor: torch.Tensor) -> Contents | None:
        return self._contents.get(tensor.untyped_storage())

    def force_fallback(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.fallback_reasons.setdefault(name, reason)

    def end_recording(self) -> None:
        """Ends the recording. A stand-in that outlives it is held by the loader, in whatever object."""
        made = [(StorageWeakRef(storage), one) for storage, one in self._contents.items() if not one.is_parameter]
        self._contents.clear()
        if any(contents.sources and not storage.expired() for storage, contents in made):
            gc.collect()
        for storage, contents in made:
            if not storage.expired():
                self.force_fallback(contents.sources, KEPT)

    @property
    def _loading(self) -> str | None:
        """The tensor that the loader is working on, if that is known."""
        return None if self.has_taken_all else self.last_taken

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _handler_of(func)
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return handler(self, func, *args, **(kwargs or {}))

    def _depend(self, target: Contents, on: Contents | None) -> None:
        """Records that `target` is made from `on`, or from a constant."""
        if on is not None and on is not target:
            target.sources |= on.sources
            self._note_read(on)
        if self.last_taken is None or not target.is_parameter:
            return
        if on is None or not on.sources:
            # Zeros and other constants are attributed to the tensor being loaded.
            target.sources.add(self.last_taken)
        elif not on.is_parameter:
            # A loader that takes all its input first holds on to everything, and so shows nothing by doing that.
            anchor = min(on.sources) if self.has_taken_all else self.last_taken
            self.load_together.update((name, anchor) for name in on.sources if name != anchor)

    def _write(self, view: torch.Tensor, inputs: Sequence[torch.Tensor] = (), reason: str | None = None) -> None:
        """Records that `view` gets zeros; or, with a `reason`, something made from `inputs`."""
        origins = [self.contents(tensor) for tensor in inputs]
        target = self.contents(view)
        if target is None:
            self._write_real(origins)
            return
        if view.numel() == 0:
            return
        for origin in origins or [None]:
            self._depend(target, origin)
        try:
            if view.dtype.itemsize != target.dtype.itemsize:
                raise TooScatteredError
            target.fill(view)
        except TooScatteredError:
            target.blocks.append(Block(Region(whole(target.shape), 0, (0,) * len(target.shape))))
            reason = reason or SCATTERED
        target.fallback_reason = target.fallback_reason or reason

    def _note_read(self, origin: Contents) -> None:
        if origin.is_parameter:
            self.reads.add((origin, self._loading))

    def _write_real(self, origins: Sequence[Contents | None]) -> None:
        """A write to a real tensor is dropped, so the loader must make it again in every update."""
        for origin in filter(None, origins):
            self._note_read(origin)
            self.force_fallback(origin.sources, KEPT)
        if any(origin and origin.sources for origin in origins):
            return
        if self._loading:
            self.force_fallback([self._loading], SIDE_EFFECT)
        else:
            self.has_side_effects = True

    def _assign(self, view: torch.Tensor, value: torch.Tensor) -> None:
        if value.shape != view.shape:
            try:
                value = value.expand(view.shape)
            except RuntimeError:
                raise InputError(f"it copies the shape {list(value.shape)} into {list(view.shape)}") from None
        target, origin = self.contents(view), self.contents(value)
        if origin is None:
            is_zero = self._is_scratch(value) and not (value.any() or value.signbit().any())
            self._write(view, reason=None if is_zero else "the loader writes values of its own")
        elif target is None or origin.fallback_reason:
            self._write(view, [value], origin.fallback_reason)
        elif (view.dtype, value.dtype) != (target.dtype, origin.dtype):
            self._write(view, [value], "the loader reinterprets its bytes as another type")
        elif view.numel():
            self._depend(target, origin)
            try:
                if target.copy(view, origin, value) != view.numel():
                    self._write(view, [value], "the loader copies memory that it has not written")
            except TooScatteredError:
                self._write(view, [value], SCATTERED)

    def _is_scratch(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() in self._scratch

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.stand_in(Contents(tuple(shape), dtype))

    def _new_like(self, tensor: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        order = list(range(tensor.dim()))
        if options.get("memory_format") != torch.contiguous_format and not tensor.is_contiguous():
            order.sort(key=tensor.stride, reverse=True)
        dense = self._new([tensor.shape[axis] for axis in order], options.get("dtype") or tensor.dtype)
        return dense.permute([order.index(axis) for axis in range(tensor.dim())])

    def _fill_with(self, view: torch.Tensor, value: float) -> torch.Tensor:
        is_zero = value == 0 and math.copysign(1, value) > 0
        self._write(view, reason=None if is_zero else f"the loader fills in the value {value}")
        return view

    # Each of the rest stands in for the operators that _HANDLERS lists for it.

    def _copy(self, func: Operator, view: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Any:
        if not (view.is_meta or value.is_meta):
            return self._other(func, view, value)
        self._assign(view, value)
        return view

    def _fill(self, func: Operator, view: torch.Tensor, *value: Any) -> Any:
        if not view.is_meta:
            return self._other(func, view, *value)
        return self._fill_with(view, value[0] if value else 0)

    def _clone(self, func: Operator, tensor: torch.Tensor, **options: Any) -> Any:
        if not tensor.is_meta:
            return self._other(func, tensor, **options)
        result = self._new_like(tensor, options)
        self._assign(result, tensor)
        return result

    def _allocate(self, func: Operator, *args: Any, **options: Any) -> Any:
        name = func.overloadpacket.__name__
        if name.endswith("_like"):
            result, rest = self._new_like(args[0], options), args[1:]
        elif name.startswith("new_"):
            result, rest = self._new(args[1], options.get("dtype") or args[0].dtype), args[2:]
        else:
            result, rest = self._new(args[0], options.get("dtype") or torch.get_default_dtype()), args[1:]
        return result if "empty" in name else self._fill_with(result, rest[0] if rest else 0)

    def _scalar(self, func: Operator, value: float, **options: Any) -> Any:
        if options.get("device") != torch.device("meta"):
            return self._other(func, value, **options)
        return self._fill_with(self._new((), options.get("dtype") or torch.get_default_dtype()), value)

    def _cat(self, func: Operator, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
        if not any(tensor.is_meta for tensor in tensors):
            return self._other(func, tensors, dim)
        parts = [t.unsqueeze(dim) for t in tensors] if func is aten.stack.default else tensors
        parts = [part for part in parts if part.shape != (0,)] or parts
        shape, dtype = list(parts[0].shape), parts[0].dtype
        for part in parts[1:]:
            shape[dim] += part.shape[dim]
            dtype = dtype if part.dtype == dtype else torch.promote_types(dtype, part.dtype)
        result = self._new(shape, dtype)
        for view, part in zip(result.split([part.shape[dim] for part in parts], dim), parts, strict=True):
            if view.shape != part.shape:
                raise InputError(f"it joins the shapes {[list(part.shape) for part in parts]} along axis {dim}")
            self._assign(view, part)
        return result

    def _pad(self, func: Operator, tensor: torch.Tensor, pads: Sequence[int], value: float = 0) -> Any:
        if not tensor.is_meta or min(pads, default=0) < 0:
            return self._other(func, tensor, pads, value)
        shape = list(tensor.shape)
        for index, pad in enumerate(pads):
            shape[-1 - index // 2] += pad
        result = inner = self._new(shape, tensor.dtype)
        if any(pads):
            self._fill_with(result, value)
        for index, before in enumerate(pads[::2]):
            inner = inner.narrow(-1 - index, before, tensor.shape[-1 - index])
        self._assign(inner, tensor)
        return result

    def _repeat(self, func: Operator, tensor: torch.Tensor, repeats: Sequence[int]) -> Any:
        if not tensor.is_meta:
            return self._other(func, tensor, repeats)
        shape = (1,) * (len(repeats) - tensor.dim()) + tuple(tensor.shape)
        result = self._new([count * size for count, size in zip(repeats, shape, strict=True)], tensor.dtype)
        tiles = result.view([n for pair in zip(repeats, shape, strict=True) for n in pair])
        self._assign(tiles, tensor.view([n for size in shape for n in (1, size)]))
        return result

    def _index(self, func: Operator, tensor: torch.Tensor, *args: Any) -> Any:
        """Follows constant indices along one axis, as a join of slices."""
        given = [args] if len(args) == 2 else [pair for pair in enumerate(args[0]) if pair[1] is not None]
        axis, index = given[0]
        if tensor.is_meta and len(given) == 1 and self._is_scratch(index) and (runs := runs_in(index, MAX_BOXES)):
            return self._cat(func, [tensor.narrow(axis, run.start, len(run)) for run in runs], axis)
        return self._other(func, tensor, *args)

    def _arange(self, func: Operator, *args: Any, **options: Any) -> Any:
        """Indices that are made on a stand-in's device would have no values."""
        on_host = {"device": torch.device("cpu")} if options.get("device") == torch.device("meta") else {}
        return self._other(func, *args, **(options | on_host))

    def _value(self, func: Operator, *args: Any, **kwargs: Any) -> Any:
        """Answers anything, so that the loader goes on to show which parameters the tensor reaches."""
        stand_ins = [tensor for tensor in tensors_in(args) if tensor.is_meta]
        if not stand_ins:
            return func(*args, **kwargs)
        for origin in filter(None, map(self.contents, stand_ins)):
            self._note_read(origin)
            self.force_fallback(origin.sources, READ)
        # The answer may steer what happens to the tensor being loaded.
        self.force_fallback([self._loading] if self._loading else [], READ)
        dtype = args[0].dtype if func is aten._local_scalar_dense.default else torch.bool
        return True if dtype == torch.bool else 1.0 if dtype.is_floating_point else 1

    def _constant(self, func: Operator, tensor: torch.Tensor) -> Any:
        self._scratch.add(tensor.untyped_storage())
        return func(tensor)

    def _decompose(self, func: Operator, *args: Any, **kwargs: Any) -> Any:
        with self:
            return func.decompose(*args, **kwargs)

    def _other(self, func: Operator, /, *args: Any, **kwargs: Any) -> Any:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        written = written_by(func, args, kwargs)
        if not any(tensor.is_meta for tensor in inputs) and all(map(self._is_scratch, written)):
            result = func(*args, **kwargs)
            old = {tensor.untyped_storage() for tensor in inputs}
            self._scratch |= {tensor.untyped_storage() for tensor in tensors_in([result])} - old
            return result

        earlier = (origin.fallback_reason for origin in map(self.contents, inputs) if origin and origin.fallback_reason)
        reason = next(earlier, f"the loader computes with it ({func.overloadpacket.__name__})")
        if written:
            for view in written:
                self._write(view, inputs, reason)
            return None if not func._schema.returns else written[0] if len(written) == 1 else tuple(written)
        try:
            result = func(*on_meta(args), **{key: on_meta(value) for key, value in kwargs.items()})
        except Exception as error:
            raise UntraceableError(reason) from error
        for tensor in tensors_in([result]):
            storage = tensor.untyped_storage()
            if storage not in self._contents:
                shape = (storage.nbytes() // tensor.itemsize,)
                self._contents[storage] = Contents(shape, tensor.dtype, fallback_reason=reason)
                for origin in map(self.contents, inputs):
                    self._depend(self._contents[storage], origin)
        return result


_ALLOCATORS = [
    f"{prefix}{kind}{suffix}"
    for kind in ("empty", "zeros", "full")
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
]
_HANDLERS: dict[Operator, Callable[..., Any] | None] = {
    aten._unsafe_view.default: None,
    aten.copy_.default: Recorder._copy,
    aten.fill_.Tensor: Recorder._copy,
    aten.fill_.Scalar: Recorder._fill,
    aten.zero_.default: Recorder._fill,
    aten.clone.default: Recorder._clone,
    aten._to_copy.default: Recorder._clone,
    aten.scalar_tensor.default: Recorder._scalar,
    aten.cat.default: Recorder._cat,
    aten.stack.default: Recorder._cat,
    aten.constant_pad_nd.default: Recorder._pad,
    aten.repeat.default: Recorder._repeat,
    **dict.fromkeys((aten.index.Tensor, aten.index_select.default), Recorder._index),
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), Recorder._arange),
    **dict.fromkeys((aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default), Recorder._value),
    aten.lift_fresh.default: Recorder._constant,
    **dict.fromkeys((aten.t_.default, aten.transpose_.default, aten.unsqueeze_.default), None),
    **dict.fromkeys((aten.squeeze_.default, aten.squeeze_.dim), None),
    **{
        getattr(getattr(aten, name), "memory_format" if name == "empty" else "default"): Recorder._allocate
        for name in _ALLOCATORS
    },
}


@cache
def _handler_of(func: Operator) -> Callable[..., Any] | None:
    """Returns None for a view, which simply runs."""
    if func in _HANDLERS:
        return _HANDLERS[func]
    # In inference mode, operators such as reshape arrive whole, and may or may not copy.
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return Recorder._decompose
    return None if func.is_view else Recorder._other
