"""Typed expressions over a request's operands, as a list in which each node follows its inputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

BOOL = np.dtype(bool)


class Node(NamedTuple):
    operation: str  # "load", "number", or one of OPERATIONS
    inputs: tuple[int, ...]
    dtype: np.dtype
    detail: Any = None  # a load's operand, or a number's bytes


class Nodes:
    """Builds an expression. A node that is there already isn't added again."""

    def __init__(self) -> None:
        self.items: list[Node] = []
        self._known: dict[Node, int] = {}

    def dtype(self, number: int) -> np.dtype:
        return self.items[number].dtype

    def add(self, node: Node) -> int:
        # Numbers stay apart even if equal, so that the kernel doesn't depend on their values.
        if node.operation == "number" or node not in self._known:
            self._known[node] = len(self.items)
            self.items.append(node)
        return self._known[node]

    def load(self, operand: int, dtype: np.dtype) -> int:
        return self.add(Node("load", (), dtype, operand))

    def number(self, value: np.ndarray) -> int:
        return self.add(Node("number", (), value.dtype, value.tobytes()))

    def apply(self, operation: str, dtype: np.dtype, *inputs: int) -> int:
        return self.add(Node(operation, inputs, dtype))

    def cast(self, number: int, dtype: np.dtype) -> int:
        return number if self.dtype(number) == dtype else self.apply("cast", dtype, number)

    def is_true(self, number: int) -> int:
        return self.cast(number, BOOL)

    def is_false(self, number: int) -> int:
        return self.apply("logical_not", BOOL, self.is_true(number))

    def all_of(self, conditions: Sequence[int]) -> int | None:
        if not conditions:
            return None
        return reduce(lambda a, b: self.apply("logical_and", BOOL, a, b), conditions)

    def include(
        self, nodes: Sequence[Node], roots: Iterable[int], load: Callable[[Node], int] | None = None
    ) -> dict[int, int]:
        """Copies the nodes that `roots` need, and returns their new numbers by their old ones.

        With `load`, each load is replaced by the node that this function returns for it.
        """
        moved: dict[int, int] = {}
        for number in needed(nodes, roots):
            node = nodes[number]
            if load and node.operation == "load":
                moved[number] = load(node)
            else:
                inputs = tuple(map(moved.__getitem__, node.inputs))
                moved[number] = self.add(node._replace(inputs=inputs))
        return moved


def needed(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The roots and all that they depend on, in order."""
    reached, waiting = set(), list(roots)
    while waiting:
        if (number := waiting.pop()) not in reached:
            reached.add(number)
            waiting += nodes[number].inputs
    return sorted(reached)
