"""Decides which items share a kernel.

Items are visited from the last to the first, and each joins as many of its consumers as it can. Every group has a
level, above those of the groups that read its results. Groups merge only at a common level, where no path joins
them, so a merge never makes a cycle and needs no search.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from gradkiln.ir.access import iteration_shape, node_domain
from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import Layout, coalesce, dense, is_reshape
from gradkiln.ir.sizes import possible
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.traits import Fusion
from gradkiln.ir.types import BOOL
from gradkiln.passes.fuse.items import Edge, Item, Whole

# Past these, a kernel runs out of address registers, or takes long to compile, and saves little more.
_MAX_STREAMS = 24
_MAX_ITEMS = 160
# A value read by more groups than this is a shared input, and no reason to make them one kernel.
_MAX_SIBLINGS = 4
# About as many vector instructions as it takes to store a vector in the outer caches and load it back.
_STORE_COST = 24
_CHEAP = 3
# Below this many points a kernel runs on one thread anyway, and its values stay in the nearest caches.
_SMALL = 1 << 14
# An epilogue may cut a GEMM's columns only into whole vectors, of the widest target.
_VECTOR = 16


class _Form(NamedTuple):
    """What limits the growth of a group."""

    domain: Domain
    # The item whose schedule the kernel takes, if it is no plain loop nest.
    anchor: Item | None
    # The distinct accesses that it loads, each of which takes an address register.
    streams: frozenset[tuple[Whole, Layout]]
    # The number of items.
    size: int

    @staticmethod
    def of(item: Item) -> _Form:
        domain = node_domain(item.node, [operand.layout for operand in item.operands])
        leads = item.node.op.fusion is not Fusion.LOOP_NEST
        streams = frozenset(
            (o.whole, coalesce(o.layout)) for o in item.operands if o.needs_memory and possible(o.type.numel > 1)
        )
        return _Form(domain, item if leads else None, streams, 1)

    @property
    def is_exclusive(self) -> bool:
        """Whether the kernel walks memory badly or serially, and so should compute only what it alone reads."""
        by_column = any(self.domain.reduced) and not self.domain.reduced[-1]
        return by_column or (self.anchor is not None and self.anchor.node.op.fusion is not Fusion.GEMM)

    def merge(self, other: _Form, inner: Item | None = None) -> _Form | None:
        """Return the form of one kernel for both, if there may be one. `inner` is then no longer loaded."""
        domain = self.domain.merge(other.domain)
        streams = frozenset(stream for stream in self.streams | other.streams if stream[0] != (inner, 0))
        count = self.size + other.size
        if domain is None or len(streams) > _MAX_STREAMS or count > _MAX_ITEMS:
            return None
        anchored, rest = (self, other) if self.anchor else (other, self)
        if anchored.anchor:
            fusion = anchored.anchor.node.op.fusion
            is_elementwise = not rest.anchor and not any(rest.domain.reduced) and rest.domain.numel == domain.numel
            if fusion is Fusion.ALONE or not is_elementwise:
                return None
            cuts_columns = fusion is Fusion.GEMM and possible(domain.sizes[-1] != anchored.domain.sizes[-1])
            if cuts_columns and possible(domain.sizes[-1] % _VECTOR != 0):
                return None
        return _Form(domain, anchored.anchor, streams, count)


@dataclass(eq=False)
class _Group:
    items: list[Item]
    form: _Form
    level: int
    # Items of other groups, visited so far, whose results this group loads.
    producers: list[Item] = field(default_factory=list)


def _row_domains(items: list[Item]) -> dict[Item, Domain]:
    """Find the items that hold one value for each row of an earlier reduction, such as a mean or its square."""
    domains: dict[Item, Domain] = {}
    for item in items:
        if item.node.op.is_reduction:
            domains[item] = Domain.of(iteration_shape(item.node), item.node.attrs["axes"])
        elif item.node.op.is_elementwise:
            for operand in item.operands:
                if operand.source in domains and is_reshape(operand.layout, operand.type.numel):
                    assert isinstance(operand.source, Item)
                    domains[item] = domains[operand.source]
    return domains


def _narrowings(items: list[Item]) -> set[Item]:
    """Find the items that would end a GEMM's epilogue well, since they cast its results to one or two bytes."""
    epilogues: set[Item | Value] = set()
    found = set()
    for item in items:
        sources = [o for o in item.operands if o.source in epilogues and is_reshape(o.layout, o.type.numel)]
        if item.node.op.fusion is Fusion.GEMM or (item.node.op.is_elementwise and sources):
            epilogues.add(item)
            dtype = item.node.types[0].dtype
            if sources and dtype is not BOOL and dtype.itemsize <= 2 < sources[0].type.dtype.itemsize:
                found.add(item)
    return found


def _spreads_rows(layout: Layout, rows: Domain) -> bool:
    """Whether `layout` repeats each row's value over that row."""
    return coalesce(layout) == coalesce(dense(rows.row_shape).broadcast(rows.sizes))


class _Grouper:
    def __init__(self, items: list[Item], written: Container[Value]) -> None:
        self.written = written
        self.groups: dict[Item, _Group] = {}
        self.row_domains = _row_domains(items)
        self.narrowings = _narrowings(items)
        # Kernels wait for a definition or a loop, which waits for the effects before it, though no value passes.
        has_definitions = any(item.node.op.defines_size for item in items)
        effects = [item for item in items if item.node.has_effect]
        is_awaited = has_definitions or any(effect.node.op.is_control for effect in effects)
        self.next_effect = dict(itertools.pairwise(effects if is_awaited else ()))
        self.mentions = {item.node: item.mentioned_symbols() for item in items if has_definitions}

    def waiting_for(self, item: Item) -> list[_Group]:
        """Return the groups that must run after the item, apart from those that read it."""
        waiting = [self.groups[self.next_effect[item]]] if item in self.next_effect else []
        if symbol := item.node.defined_symbol:
            waiting += [group for later, group in self.groups.items() if symbol in self.mentions[later.node]]
        return waiting

    def streamed_form(self, item: Item, group: _Group, uses: list[tuple[Item, int]]) -> _Form | None:
        """Return the form in which `group` can take the item's elements from registers, if there is one."""
        if item in self.narrowings and group.form.anchor and group.form.anchor.node.op.fusion is Fusion.GEMM:
            # Its own GEMM could not follow it into this kernel, and would have to store wider results.
            return None
        form: _Form | None = group.form
        for consumer, index in uses:
            operand = consumer.operands[index]
            if form is None or index < consumer.node.op.addressed:
                return None
            if not is_reshape(operand.layout, operand.type.numel):
                rows = self.row_domains.get(item)
                # Working row by row must leave the threads rows to share, each of them close together.
                if not rows or not (typical(rows.numel) <= _SMALL or (rows.reduced[-1] and typical(rows.rows) > 1)):
                    return None
                if not _spreads_rows(operand.layout, rows):
                    return None
                form = form.merge(_Form(rows, None, frozenset(), 0))
        return form

    def ceiling(self, group: _Group) -> float:
        """Return the level below which the group must stay, to run after its producers."""
        return min((self.groups[producer].level for producer in group.producers), default=math.inf)

    def work_to_recompute(self, operand: Edge, group: _Group, budget: int) -> float:
        """Return the instructions that give `group` this operand with no further traffic, or infinity."""
        source = operand.source
        repeats = typical(operand.type.numel) * 8 <= typical(operand.layout.numel)
        if not operand.needs_memory or repeats or (operand.whole, coalesce(operand.layout)) in group.form.streams:
            return 0
        if not isinstance(source, Item) or not is_reshape(operand.layout, operand.type.numel):
            return math.inf
        return self.work_of(source, group, budget)

    def is_cheap(self, item: Item, group: _Group) -> bool:
        """Whether `group` gets the item cheaply from what it reads, and at most one shared value in its place."""
        if self.work_of(item, group, _STORE_COST) < math.inf:
            return True
        if not item.node.op.is_elementwise or item.is_result or item.node.op.cost > _CHEAP:
            return False
        missing = [o for o in item.operands if self.work_to_recompute(o, group, _CHEAP) == math.inf]
        if len(missing) != 1:
            return False
        source, layout, _ = missing[0]
        if not is_reshape(layout, missing[0].type.numel):
            return False
        if isinstance(source, Item):
            is_shared = len(source.uses) > 1 or self.is_cheap(source, group)
        else:
            # An input is in memory anyway, but reading it later could keep a write to it from being made in place.
            is_shared = source not in self.written
        return is_shared and typical(missing[0].type.nbytes) <= typical(item.node.types[0].nbytes)

    def work_of(self, item: Item, group: _Group, budget: int) -> float:
        """Return the instructions with which `group` can compute the item itself, or infinity if over `budget`."""
        if not item.node.op.is_elementwise or item.is_result:
            return math.inf
        work: float = max(item.node.op.cost, 1)
        for operand in item.operands:
            if work > budget:
                break
            work += self.work_to_recompute(operand, group, budget - int(work))
        return work if work <= budget else math.inf

    def recompute(self, item: Item, users: dict[_Group, list[tuple[Item, int]]]) -> None:
        """Give later kernels their own copy of the item where that is cheaper than storing it for them."""
        if typical(item.node.types[0].numel) <= _SMALL or any(i < user.node.op.addressed for user, i in item.uses):
            return
        for group in sorted(users, key=lambda group: group.level)[:-1]:
            form = self.streamed_form(item, group, users[group])
            if not form or not self.is_cheap(item, group):
                continue
            merged = form.merge(_Form.of(item), item)
            if not merged:
                continue
            twin = Item(item.node, item.position, list(item.operands), users.pop(group))
            for consumer, index in twin.uses:
                consumer.operands[index] = consumer.operands[index]._replace(source=twin)
                item.uses.remove((consumer, index))
            group.items.append(twin)
            group.form = merged
            self.groups[twin] = group

    def absorb(self, home: _Group, other: _Group) -> None:
        home.items += other.items
        home.producers += other.producers
        self.groups.update(dict.fromkeys(other.items, home))

    def join_reductions(self, users: dict[_Group, list[tuple[Item, int]]]) -> None:
        """Let reductions down the columns of one value share a pass over it."""
        columns = [
            g for g in users if g.form.is_exclusive and not g.form.anchor and typical(g.form.domain.numel) > _SMALL
        ]
        for home, other in itertools.combinations(columns[: 2 * _MAX_SIBLINGS], 2):
            level = max(home.level, other.level)
            if home not in users or other not in users or level >= min(self.ceiling(home), self.ceiling(other)):
                continue
            if home.form.domain.numel == other.form.domain.numel and (form := home.form.merge(other.form)):
                home.form, home.level = form, level
                users[home] += users.pop(other)
                self.absorb(home, other)

    def place(self, item: Item) -> None:
        """Put the item in one group with as many of its consumers as can be, at the lowest level that allows."""
        users: dict[_Group, list[tuple[Item, int]]] = {}
        for use in item.uses:
            users.setdefault(self.groups[use[0]], []).append(use)
        if len(users) > 1:
            self.join_reductions(users)
            self.recompute(item, users)
        candidates: dict[_Group, _Form] = {}
        if item.node.op.streams_result and len(users) <= _MAX_SIBLINGS:
            for group in sorted(users, key=lambda group: -group.level):
                form = self.streamed_form(item, group, users[group])
                if form and not (form.is_exclusive and (len(users) > 1 or item.is_result)):
                    candidates[group] = form
        for group in self.waiting_for(item):
            users.setdefault(group, [])
            candidates.pop(group, None)
        level = max((group.level if group in candidates else group.level + 1 for group in users), default=0)
        while True:
            merged, joined = _Form.of(item), []
            for group, form in candidates.items():
                if level < self.ceiling(group) and (larger := merged.merge(form, item)):
                    merged = larger
                    joined.append(group)
            if all(group in joined or group.level < level for group in users):
                break
            level += 1

        home = max(joined, key=lambda group: len(group.items), default=None) or _Group([], merged, level)
        home.form, home.level = merged, level
        for group in users:
            if group not in joined:
                group.producers.append(item)
            elif group is not home:
                self.absorb(home, group)
        home.items.append(item)
        self.groups[item] = home


def group(items: list[Item], written: Container[Value]) -> list[list[Item]]:
    """Return the items of each kernel, producers first. `written` are the inputs that the graph writes."""
    grouper = _Grouper(items, written)
    for item in reversed(items):
        grouper.place(item)
    groups = dict.fromkeys(grouper.groups[item] for item in items)
    return [sorted(group.items, key=lambda item: item.position) for group in groups]
