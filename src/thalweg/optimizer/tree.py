"""An array, or lists, tuples and dicts of arrays, seen as a sequence of leaves."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

_LISTS = frozenset({list, tuple})


class Tree:
    """The shape of a container. `paths` name its leaves, as in "['layer'][0]"."""

    def __init__(self, example: Any) -> None:
        self._kind: type | None = None
        self._children: dict[Any, Tree] = {}
        if isinstance(example, Mapping):
            self._kind, self._children = dict, {key: Tree(v) for key, v in example.items()}
        elif isinstance(example, list | tuple):
            self._kind = list if isinstance(example, list) else tuple
            self._children = dict(enumerate(map(Tree, example)))
        below = [f"[{key!r}]{path}" for key, tree in self._children.items() for path in tree.paths]
        self.paths: list[str] = below if self._kind else [""]

    def leaves(self, value: Any, name: str) -> list[Any]:
        """The leaves of a container of this shape, or an error that says how it differs."""
        if self._kind is None:
            return [value]
        if self._kind is dict:
            if not isinstance(value, Mapping):
                raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
            if value.keys() != self._children.keys():
                raise ValueError(
                    f"{name} must have the keys {list(self._children)}, not {list(value)}"
                )
        elif not isinstance(value, list | tuple):
            raise TypeError(f"{name} must be a list or a tuple, not {type(value).__name__}")
        elif len(value) != len(self._children):
            raise ValueError(f"{name} must have {len(self._children)} items, not {len(value)}")
        found = []
        for key, tree in self._children.items():
            found += tree.leaves(value[key], f"{name}[{key!r}]") if tree._kind else [value[key]]
        return found

    def quick_leaves(self) -> Callable[[Any], tuple[Any, ...]]:
        """A faster `leaves`, which gives no leaves where that one would explain."""
        count = len(self._children)
        if self._kind is None:
            return lambda value: (value,)
        if count == 1 or any(tree._kind for tree in self._children.values()):
            return self._leaves_or_none
        if self._kind is dict:
            pick, keys = itemgetter(*self._children), set(self._children)
            return lambda value: pick(value) if type(value) is dict and value.keys() == keys else ()
        return lambda value: tuple(value) if type(value) in _LISTS and len(value) == count else ()

    def _leaves_or_none(self, value: Any) -> tuple[Any, ...]:
        try:
            return tuple(self.leaves(value, ""))
        except TypeError, ValueError:
            return ()

    def build(self, leaves: Iterator[Any]) -> Any:
        """A container of this shape."""
        if self._kind is None:
            return next(leaves)
        items = {key: tree.build(leaves) for key, tree in self._children.items()}
        return items if self._kind is dict else self._kind(items.values())
