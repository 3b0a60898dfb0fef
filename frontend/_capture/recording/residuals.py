"""Residuals: the values that are kept for a backward pass which runs in another graph than its forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gradkiln._capture.recording.checkpoints import Checkpoints, Recipe, Recomputation, ancestry, is_free, recipe_for
from gradkiln._core.tape import TapeNode
from gradkiln.ir.graph import Node, Value


class Residuals:
    """The values from which all that some nodes of history have saved can be had again.

    `users` gives, for each, the nodes that need it. A value that `is_repeated` is computed again from its operands.
    """

    def __init__(
        self, nodes: Iterable[TapeNode], checkpoints: Checkpoints, is_repeated: Callable[[Value], bool] = is_free
    ) -> None:
        saved: dict[Node, list[Any]] = {
            node: [item.data for item in node.saved if item] for node in nodes if node.saved
        }
        self.users: dict[Value, set[Node]] = {}
        self._is_repeated = is_repeated
        self._placement = checkpoints.placement
        # The checkpointed `call` within which each node was recorded, if any, and how to compute that again.
        self._calls = {node: checkpoints.around(node) for node in saved}
        within: dict[Node, list[Value]] = {}
        for node, values in saved.items():
            if call := self._calls[node]:
                within.setdefault(call, []).extend(values)
        self._recipes: dict[Node | None, Recipe] = {call: recipe_for(call, values) for call, values in within.items()}
        for node, values in saved.items():
            self._keep(values, node)

    def _keep(self, values: list[Value], user: Node) -> None:
        recipe = self._recipes.get(self._calls[user])
        if recipe and any(value in recipe.results for value in values):
            values = [*recipe.operands, *(value for value in values if value not in recipe.results)]
        seen: set[Value] = set()
        for root in values:
            for value in ancestry(root, seen, self._is_repeated):
                seen.add(value)
                if not self._is_repeated(value):
                    self.users.setdefault(value, set()).add(user)

    def restorer(self, fetch: Callable[[Value], Value]) -> Callable[[Node, Value], Value]:
        """Return what brings a value that a node saved into the running trace, where `fetch` gives the residuals."""
        recomputations: dict[Node | None, Recomputation] = {}

        def is_repeated(value: Value) -> bool:
            # Freezing turns inputs into constants after they were saved.
            return value not in self.users and self._is_repeated(value)

        def restore(node: Node, value: Value) -> Value:
            call = self._calls[node]
            if call not in recomputations:
                recomputations[call] = Recomputation(self._recipes.get(call), self._placement, fetch, is_repeated)
            return recomputations[call].get(value)

        return restore
