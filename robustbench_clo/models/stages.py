"""Cuts a graph that was recorded for one batch size into a sequence of layers that take any batch.

Surveys need layers through which the whole computation passes, and the stages are such layers.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, fx, nn

from robustbench_clo.core.errors import CloBenchError, explained

ROUNDING = 1e-4


class InGroups(nn.Module):
    """Runs a stage that takes batches of only one size on any batch, in one vectorised pass or group by group."""

    def __init__(self, stage: nn.Module, size: int, vectorised: bool) -> None:
        super().__init__()
        self.stage, self.size, self.vectorised = stage, size, vectorised

    def forward(self, batch: Tensor) -> Tensor:
        count = len(batch)
        if missing := -count % self.size:
            batch = torch.cat([batch, batch[-1:].expand(missing, *batch.shape[1:])])
        if not self.vectorised:
            return torch.cat([self.stage(group.clone()) for group in batch.split(self.size)])[:count]
        with warnings.catch_warnings(action="ignore"):  # vmap warns of each operator that it runs in a loop
            groups: Tensor = torch.vmap(self.stage)(batch.unflatten(0, (-1, self.size)))
        return groups.flatten(0, 1)[:count]


def in_stages(module: fx.GraphModule, groups: Tensor) -> nn.Sequential:
    """Cut the graph, and give each stage the fastest form that agrees with it on `groups`, a few recorded batches."""
    stages, size, batches = nn.Sequential(), groups.shape[1], list(groups)
    # In a quantised graph, the last bit that a batch changes can grow into a whole step.
    rounds = any(str(node.target).startswith(("aten.round", "quantized")) for node in module.graph.nodes)
    for stage in _cut(module, size):
        together, batches = torch.cat(batches), [stage(batch.clone()) for batch in batches]
        faster = [] if rounds else [stage, InGroups(stage, size, vectorised=True)]
        sound = (form for form in faster if _takes_any_batch(form, together, torch.cat(batches)))
        stages.append(next(sound, InGroups(stage, size, vectorised=False)))
    return stages


def agree(found: Tensor, expected: Tensor, rounding: float = ROUNDING) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found.float() - expected.float()).abs().max() <= rounding * expected.float().abs().max())


def _takes_any_batch(stage: nn.Module, batch: Tensor, expected: Tensor) -> bool:
    """A stage with a fixed batch may fail, but it may as well mix the images or return one row."""
    with suppress(CloBenchError), explained("The stage has a fixed batch"):
        return all(agree(stage(batch[rows].clone()), expected[rows]) for rows in (slice(None), slice(1)))
    return False


def _cut(module: fx.GraphModule, size: int) -> Iterator[fx.GraphModule]:
    """End a stage wherever all that follows needs only one tensor, with a row for each image."""
    start, *steps, output = (node for node in module.graph.nodes if node.op != "get_attr")
    position = {node: at for at, node in enumerate([start, *steps, output])}
    pending, needed = list[fx.Node](), {start}
    for node in steps:
        pending.append(node)
        needed = {each for each in (*needed, node) if any(position[user] > position[node] for user in each.users)}
        value = node.meta.get("val")
        if needed == {node} and isinstance(value, Tensor) and value.shape[:1] == (size,):
            yield _stage(module, start, pending, node)
            start, pending = node, []
    if pending:
        yield _stage(module, start, pending, output.all_input_nodes[0])


def _stage(module: fx.GraphModule, start: fx.Node, steps: list[fx.Node], end: fx.Node) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {start: graph.placeholder("batch")}
    for node in steps:
        copies[node] = graph.node_copy(node, lambda used: copies.get(used) or graph.get_attr(str(used.target)))
        copies[node].meta = {}  # it holds the recording's fake tensors, which cannot be copied
    graph.output(copies[end])
    return fx.GraphModule(module, graph)
