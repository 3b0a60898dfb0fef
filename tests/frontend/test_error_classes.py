"""Errors keep the class by which programs for version 0.1.0 catch them."""

import pytest

import gradkiln as gk


def test_uniform_integers_are_not_implemented_whatever_the_bounds():
    with pytest.raises(NotImplementedError, match="uint8"):
        gk.ones(2, dtype=gk.uint8).uniform_(0, 256)


@pytest.mark.parametrize("kind", [TypeError, NotImplementedError])
def test_scatter_refuses_to_multiply(kind):
    with pytest.raises(kind, match="multiply"):
        gk.ones(2).scatter(0, gk.tensor([0]), 2.0, reduce="multiply")


def test_an_index_of_too_few_dimensions_is_named():
    with pytest.raises(RuntimeError, match="gather: the index must have 2 dimensions, as the input has, but has 1"):
        gk.zeros(1, 17).gather(1, gk.tensor([0]))
