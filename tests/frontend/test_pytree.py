"""The one walker of nested containers."""

import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

import pytest

from gradkiln._core.pytree import children, tree_map, with_children

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    unset: int = dataclasses.field(init=False, repr=False, compare=False)


class Batch(dict):
    def __init__(self, value):
        super().__init__(z=value, a="text")


MAKERS = [
    lambda x: [x, None],
    lambda x: (x,),
    lambda x: Pair("text", x),
    lambda x: OrderedDict(z=x, a=[x]),
    lambda x: defaultdict(list, key=x),
    Frozen,
    Batch,
]


@pytest.mark.parametrize("make", MAKERS)
def test_a_changed_container_keeps_its_class_and_order_and_the_original_stays(make):
    original = make(make(1))
    result = tree_map(lambda leaf: 2 if leaf == 1 else leaf, original)
    assert type(result) is type(original) and repr(result) == repr(make(make(2)))
    assert original == make(make(1))


@pytest.mark.parametrize("make", MAKERS)
def test_an_unchanged_container_is_copied_only_on_request(make):
    original = make(1)
    assert tree_map(lambda leaf: leaf, original) is original
    twin = tree_map(lambda leaf: leaf, original, copies_all=True)
    assert twin == original and twin is not original


def test_a_mapping_that_cannot_be_changed_becomes_a_dict():
    proxy = MappingProxyType({"a": 1})
    assert children(proxy) == {"a": 1} and with_children(proxy, {"a": 2}) == {"a": 2}


def test_the_attributes_of_a_tuple_follow_its_items():
    class Named(tuple):
        def __init__(self, items):
            self.first, self.label = self[0], "text"

    result = tree_map(lambda leaf: leaf + 1, Named([1]))
    assert type(result) is Named and (result, result.first, result.label) == ((2,), 2, "text")


def test_a_reference_back_to_a_parent_is_not_followed():
    parent = {"value": 1}
    parent["child"] = Frozen(parent)
    result = tree_map(lambda leaf: leaf + 1, parent)
    assert result["value"] == 2 and result["child"] is parent["child"]
