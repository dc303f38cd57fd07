"""A Sender's `exclude` and `rename`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard._core import select_names
from reshard._errors import InputError
from reshard._layout import Buffer, Offer
from reshard._trainers.torch.lora import once_merged


@dataclass(frozen=True)
class Selection:
    """The patterns and the prefixes, as the program's --exclude and --rename have them."""

    exclude: list[str]
    rename: dict[str, str]

    @staticmethod
    def of(exclude: Collection[str], rename: Mapping[str, str] | None) -> "Selection":
        if isinstance(exclude, str) or not isinstance(exclude, Collection) or not all(map(_is_name, exclude)):
            raise InputError(f'exclude must be a list of patterns, such as ["v_head.*"], not {exclude!r}')
        if rename is not None and not (isinstance(rename, Mapping) and all(map(_is_name, [*rename, *rename.values()]))):
            raise InputError(f'rename must map old prefixes to new ones, as {{"policy.": ""}} does, not {rename!r}')
        return Selection(sorted(exclude), dict(rename or {}))

    def __bool__(self) -> bool:
        return bool(self.exclude or self.rename)

    def apply(self, whole: Offer) -> tuple[dict[str, str], Offer]:
        """Returns the new name of each tensor of the `whole` trainer that is kept, and what it then offers."""
        tensors = once_merged(whole.tensors)
        new = select_names([*tensors, *whole.aliases], self.exclude, list(self.rename.items()))
        if not new:
            raise InputError(f"exclude={self.exclude} leaves no tensor to send")
        excluded = {name: info for name, info in tensors.items() if name not in new}
        names = {name: new[name] for name in tensors if name in new}
        aliases = {}
        for alias, first in whole.aliases.items():
            if alias not in new:
                excluded[alias] = tensors[first]
            elif names.setdefault(first, new[alias]) != new[alias]:  # If the first is excluded, this takes its place.
                aliases[new[alias]] = names[first]
        for factor in whole.tensors.keys() - tensors.keys():  # An adapter goes with its matrix.
            if (matrix := factor.rpartition(".")[0]) in names:
                names[factor] = names[matrix] + factor.removeprefix(matrix)
        taken = set(new.values())
        return names, replace(
            whole,
            tensors={names[name]: info for name, info in whole.tensors.items() if name in names},
            aliases=aliases,
            excluded={name: info for name, info in excluded.items() if name not in taken},
            without_hub_form=frozenset(names[name] for name in whole.without_hub_form if name in names),
            kept_in_fp32={
                dtype: frozenset(names[name] for name in kept if name in names)
                for dtype, kept in whole.kept_in_fp32.items()
            },
        )


def selected(buffers: Sequence[Buffer], names: Mapping[str, str]) -> list[Buffer]:
    """Keeps every buffer, since a source lends a tensor for each, but only the pieces that have `names`."""
    return [
        replace(one, pieces=[replace(piece, name=names[piece.name]) for piece in one.pieces if piece.name in names])
        for one in buffers
    ]


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isprintable()
