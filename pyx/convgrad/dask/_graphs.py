"""Builds the graphs. Images are ``[N, C, *size]`` here, with their channels in one chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from operator import getitem
from typing import Any

import numpy as np
from dask.array import Array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from convgrad.dask import _blocks
from convgrad.dask._axes import Axis, Chunks, Reach, ranges_of
from convgrad.dask._blocks import Options, Shape
from convgrad.dask._halos import Graph, Source

FAN_IN = 8  # terms per node of the tree that sums a parameter's gradient
DType = np.dtype[Any]


@dataclass(frozen=True)
class Problem:
    """A convolution whose arguments have been checked."""

    axes: tuple[Axis, ...]  # the batch, then the spatial ones
    channels: tuple[int, int]  # in and out
    options: Options  # all but the padding, which differs between chunks
    dtype: DType

    def input_chunks(self, y: Array) -> list[Chunks]:
        return _with_channels([*map(Axis.input_chunks, self.axes, _without_channels(y.chunks))], (self.channels[0],))

    def output_chunks(self, x: Array) -> list[Chunks]:
        return _with_channels([*map(Axis.output_chunks, self.axes, _without_channels(x.chunks))], (self.channels[1],))


@dataclass(frozen=True)
class _ChunkTask:
    """The work for one chunk of a result."""

    index: tuple[int, ...]
    shape: Shape
    operand: Task
    covered: tuple[slice, ...]
    options: Options


def conv(problem: Problem, x: Array, w: Array, bias: Array | None) -> Array:
    name, graph = f"conv-{tokenize(problem, x, w, bias)}", Graph()
    chunks = problem.output_chunks(x)
    for call in _calls(problem, chunks, x, name, graph, forward=True):
        key = (name, *call.index)
        graph[key] = Task(key, _blocks.conv, call.operand, _only_chunk(w), _only_chunk(bias), call.options)
    return _array(name, graph, chunks, problem.dtype, x, w, bias)


def conv_transpose(problem: Problem, y: Array, w: Array, bias: Array | None) -> Array:
    name, graph = f"conv_transpose-{tokenize(problem, y, w, bias)}", Graph()
    chunks = problem.input_chunks(y)
    for call in _calls(problem, chunks, y, name, graph, forward=False):
        key, place = (name, *call.index), (call.shape, call.covered, call.options)
        graph[key] = Task(key, _blocks.conv_transpose, call.operand, _only_chunk(w), _only_chunk(bias), *place)
    return _array(name, graph, chunks, problem.dtype, y, w, bias)


def conv_grad(
    problem: Problem, x: Array | Shape, w: Array | Shape, dy: Array, wrt: tuple[str, ...]
) -> dict[str, Array]:
    """`wrt` names "x", "w" or both. They come from one call per chunk of `x`, so only `dy` has halos."""
    token, graph = tokenize(problem, x, w, dy, wrt), Graph()
    name = f"conv_grad-{token}"
    chunks = list(x.chunks) if isinstance(x, Array) else problem.input_chunks(dy)
    x_values = x if "w" in wrt else None
    w_values = w if "x" in wrt else None
    w_shape = w.shape if isinstance(w, Array) else w
    calls = list(_calls(problem, chunks, dy, name, graph, forward=False))
    for call in calls:
        key = (name, *call.index)
        x_block = call.shape if x_values is None else TaskRef((x_values.name, *call.index))  # type: ignore[union-attr]
        factors = x_block, _only_chunk(w_values) or w_shape, call.operand
        graph[key] = Task(key, _blocks.conv_grad, *factors, wrt, problem.dtype, call.covered, call.options)
    shared = _layer(name, graph, x_values, w_values, dy)

    results = {}
    for gradient in wrt:
        part = f"conv_grad_{gradient}-{token}"
        parts = {
            (part, *call.index): Task((part, *call.index), getitem, TaskRef((name, *call.index)), gradient)
            for call in calls
        }
        layers = HighLevelGraph({**shared.layers, part: parts}, {**shared.dependencies, part: {name}})
        if gradient == "x":
            results["x"] = Array(layers, part, chunks, dtype=problem.dtype)
        else:
            results["w"] = _sum(layers, part, list(parts), w_shape, problem.dtype)
    return results


def bias_grad(dy: Array, dtype: DType) -> Array:
    name = f"conv_grad_bias-{tokenize(dy, dtype)}"
    graph = {
        (name, *index): Task((name, *index), _blocks.bias_grad, TaskRef((dy.name, *index)), dtype)
        for index in np.ndindex(dy.numblocks)
    }
    return _sum(_layer(name, graph, dy), name, list(graph), dy.shape[1:2], dtype)


def _calls(
    problem: Problem, chunks: Sequence[Chunks], operand: Array, name: str, graph: Graph, *, forward: bool
) -> Iterator[_ChunkTask]:
    source = Source(operand, f"halo-{name}", graph)
    find_reach = Axis.reach_of_outputs if forward else Axis.reach_of_inputs
    per_axis: list[list[tuple[int, int, Reach]]] = [
        [(number, len(cells), find_reach(axis, cells)) for number, cells in enumerate(ranges_of(lengths))]
        for axis, lengths in zip(problem.axes, _without_channels(chunks), strict=True)
    ]
    for entries in product(*per_axis):
        index, shape, reaches = zip(*entries, strict=True)
        yield _ChunkTask(
            tuple(_with_channels(index, 0)),
            tuple(_with_channels(shape, chunks[1][0])),
            source.gather(_with_channels([reach.source for reach in reaches], range(operand.shape[1]))),
            tuple(_with_channels([reach.covered for reach in reaches], slice(None))),
            problem.options | {"padding": tuple(reach.padding for reach in reaches[1:])},
        )


def _sum(layers: HighLevelGraph, terms_name: str, terms: list[Any], shape: Shape, dtype: DType) -> Array:
    """Adds the terms in a tree that their order alone fixes, and rounds to `dtype` at its root."""
    name, graph = f"sum-{terms_name}", Graph()
    while len(terms) > FAN_IN:
        groups = [terms[start : start + FAN_IN] for start in range(0, len(terms), FAN_IN)]
        terms = [(f"partial-{name}", len(graph) + number) for number in range(len(groups))]
        for key, group in zip(terms, groups, strict=True):
            graph[key] = Task(key, _blocks.add_up, List(*map(TaskRef, group)), _blocks.sum_type(dtype))
    root = (name, *[0] * len(shape))
    graph[root] = Task(root, _blocks.add_up, List(*map(TaskRef, terms)), dtype)
    layers = HighLevelGraph({**layers.layers, name: graph}, {**layers.dependencies, name: {terms_name}})
    return Array(layers, name, [(length,) for length in shape], dtype=dtype)


def _only_chunk(parameter: Any) -> TaskRef | None:
    return None if parameter is None else TaskRef((parameter.name, *[0] * parameter.ndim))


def _layer(name: str, graph: Graph, *operands: Any) -> HighLevelGraph:
    return HighLevelGraph.from_collections(name, graph, [operand for operand in operands if operand is not None])


def _array(name: str, graph: Graph, chunks: Sequence[Chunks], dtype: DType, *operands: Array | None) -> Array:
    return Array(_layer(name, graph, *operands), name, chunks, dtype=dtype)


def _without_channels(per_axis: Sequence[Any]) -> list[Any]:
    return [per_axis[0], *per_axis[2:]]


def _with_channels(per_axis: Sequence[Any], channels: Any) -> list[Any]:
    return [per_axis[0], channels, *per_axis[1:]]
