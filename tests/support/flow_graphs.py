"""Graphs with loops, branches and sizes from data, as IR text for `graph_of`."""

import numpy as np

from gradkiln.ir.interpreter import interpret
from gradkiln.runtime.storage import address_of

# A recurrent layer, last row first, whose output depends on whether a row's sum is positive.
RECURRENT = """
    symbol n(min=0, max=1000, hint=3)
    symbol b(min=0, max=1000, hint=2)
    input %h: f32[b,8]
    input %xs: f32[n,b,8]
    input %w: f32[8,8]
    %z: f32[b,8], %ys: f32[n,b,8] = scan(%h,%xs,%w, carried=1, sliced=1, length=n, reverse=true, shapes=[[b,8]]) body {
      input %s: f32[b,8]
      input %x: f32[b,8]
      input %m: f32[8,8]
      %product: f32[b,8] = matmul(%s, %m)
      %sum: f32[b,8] = add(%product, %x)
      %total: f32[1,1] = sum(%x, axes=[0,1])
      %one: f32[] = view(%total, layout=<[] * [] + 0>)
      %zero: f32[] = full(value=0.0)
      %p: bool[] = lt(%zero, %one)
      %y: f32[b,8] = cond(%sum, %p, carried=0, shapes=[[b,8]]) then {
        input %a: f32[b,8]
        %running: f32[b,8] = cumsum(%a, axis=0)
        %again: f32[b,8] = cumsum(%running, axis=1)
        %t: f32[b,8] = tanh(%again)
        return %t
      } otherwise {
        input %c: f32[b,8]
        return %c
      }
      %new: f32[b,8] = tanh(%sum)
      write %s = %new
      return %y
    }
    return %z, %ys
"""
# Counts up to `limit`, adds each count to `state`, and fails at `stop`.
COUNTING = """
    input %state: i64[]
    input %limit: i64[]
    input %stop: i64[]
    %zero: i64[] = full(value=0)
    %first: bool[] = lt(%zero, %limit)
    %over: bool[], %trips: i64[], %sum: i64[] = while_loop(%first, %zero, %state, %limit, %stop, carried=3) body {
      input %going: bool[]
      input %i: i64[]
      input %s: i64[]
      input %most: i64[]
      input %bad: i64[]
      %same: bool[] = eq(%i, %bad)
      %ok: bool[] = not(%same)
      check(%ok, %i, error="IndexError", message="stopped at {}") at "loop.py":3
      %one: i64[] = full(value=1)
      %next: i64[] = add(%i, %one)
      %more: i64[] = add(%s, %i)
      %again: bool[] = lt(%next, %most)
      write %going = %again
      write %i = %next
      write %s = %more
      return
    }
    write %state = %sum
    return %trips
"""
# Returns the running sums of `count` positions, and a number from the first of them for each of `counts`.
PREFIXES = """
    symbol k(min=0, max=99999, hint=4) from data
    symbol m(min=0, max=99999, hint=2, at_most=[k]) from data
    input %calls: i64[]
    input %count: i64[]
    input %counts: i64[3]
    define_size(%count, symbol=k) at "sizes.py":4
    %positions: i64[k] = iota()
    %sums: i64[k] = cumsum(%positions, axis=0)
    %twice: i64[k] = cumsum(%sums, axis=0)
    %totals: i64[3] = scan(%counts, %twice, carried=0, sliced=1, length=3, reverse=false, shapes=[[]]) body {
      input %length: i64[]
      input %all: i64[k]
      define_size(%length, symbol=m) at "sizes.py":9
      %lengths: i64[k] = full_symbolic(value=m)
      %scaled: i64[k] = mul(%all, %lengths)
      %whole: i64[k] = cumsum(%scaled, axis=0)
      %first: i64[m] = view(%whole, layout=<[m] * [1] + 0>)
      %order: i64[m] = argsort(%first, axis=0, descending=true)
      %product: i64[m] = mul(%order, %first)
      %total: i64[1] = sum(%product, axes=[0])
      return %total
    }
    %one: i64[] = full(value=1)
    %more: i64[] = add(%calls, %one)
    write %calls = %more
    return %sums, %totals
"""


def recurrent_inputs(length, batch):
    rng = np.random.default_rng(length)
    return [rng.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in ((batch, 8), (length, batch, 8), (8, 8))]


def prefixes_inputs(count, counts):
    return [np.array(0), np.array(count), np.array(counts)]


def called(run, inputs, sizes=()):
    return [result.array for result in run(list(map(address_of, inputs)), sizes)]


def assert_as_interpreted(run, graph, inputs, sizes=()):
    twins = [array.copy() for array in inputs]
    expected = *interpret(graph, twins, sizes), *twins
    for got, wanted in zip((*called(run, inputs, sizes), *inputs), expected, strict=True):
        np.testing.assert_allclose(got.ravel(), wanted.ravel(), rtol=1e-3, atol=1e-4, strict=True)
