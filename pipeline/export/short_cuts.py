"""Branches that only skip work which would change nothing, as resizing a table to the size that it has.

A graph holds one side of a branch. It may serve for the other too, if the two compute the same steps and differ only
in how they move, pad or resize values. Such a difference shows for nearly all values, so a comparison would find it.
One in any other step, such as a clamp, may show only for values that no sample has.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.export import ExportedProgram

from pipeline.contract.components import ComponentSpec
from pipeline.errors import StageError
from pipeline.export import guards, probes
from pipeline.export.axes import Sizes
from pipeline.export.intervals import REARRANGING, name_of, value_of
from pipeline.family.recording import Tensors

_MOVING = REARRANGING | {"slice", "select", "narrow", "cat", "concat", "pad", "constant_pad_nd"}
_RESIZING = ("upsample_", "_upsample_", "adaptive_avg_pool")
#: The other side may branch again. Each path through it takes a trace.
_MOST_PATHS = 16
_MOST_SIZES = 300_000
#: For each path.
_MOST_PROBES = 16


@dataclass(frozen=True)
class OtherSides:
    """Those of one component's branches on sizes."""

    #: Traces the component with these inputs.
    trace: Callable[[Tensors], ExportedProgram]
    spec: ComponentSpec
    example: Tensors
    domain: guards.Domain
    _known: dict[str, list[Sizes] | None] = field(default_factory=dict)

    def sizes_to_compare(self, program: ExportedProgram, untraced: Sequence[Sizes]) -> list[Sizes] | None:
        """Where a program must be compared with PyTorch, for it to serve at sizes that take another side.

        Args:
            program: The component's trace. It is read only the first time, so it may since have been decomposed.
            untraced: Every combination of the sizes that take the other side of one branch.

        Returns:
            Some sizes of each path through that side. `None` if one of them computes other steps.
        """
        key = repr(untraced)
        if key not in self._known:
            self._known[key] = self._follow(program, list(untraced))
        return self._known[key]

    def _follow(self, program: ExportedProgram, pending: list[Sizes]) -> list[Sizes] | None:
        compared: list[Sizes] = []
        for _ in range(_MOST_PATHS):
            try:
                other = self.trace(probes.resized(self.spec, self.example, pending[0]))
            except StageError:
                return None
            if not _have_the_same_steps(program, other):
                return None
            axes, is_on_path = guards.path_of(other, self.spec.inputs, self.domain)
            for axis in sorted(set(axes) - set(pending[0])):
                sizes = self.domain.ranges[axis].sizes
                if len(pending) * len(sizes) > _MOST_SIZES:
                    return None
                pending = [known | {axis: size} for known in pending for size in sizes]
            compared += guards.spread(list(filter(is_on_path, pending)), _MOST_PROBES)
            pending = list(itertools.filterfalse(is_on_path, pending))
            if not pending:
                return compared
        return None


def _have_the_same_steps(general: ExportedProgram, special: ExportedProgram) -> bool:
    pairs = itertools.zip_longest(_steps(general), _steps(special))
    return all(
        ours is not None
        and theirs is not None
        and ours.target == theirs.target
        and _are_alike((ours.args, ours.kwargs), (theirs.args, theirs.kwargs))
        for ours, theirs in pairs
    )


def _steps(program: ExportedProgram) -> Iterator[fx.Node]:
    """The nodes that compute tensors, and do more than move values."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            is_moving = name_of(node) in _MOVING or name_of(node).startswith(_RESIZING)
            if node.op == "call_function" and isinstance(value_of(node), torch.Tensor | tuple | list) and not is_moving:
                yield node


def _are_alike(general: object, special: object) -> bool:
    """Of two steps' arguments. What is computed in the general trace may be a constant where a size is known."""
    if isinstance(general, dict) and isinstance(special, dict):
        return _are_alike(sorted(general.items()), sorted(special.items()))
    if isinstance(general, list | tuple) and isinstance(special, list | tuple):
        return len(general) == len(special) and all(map(_are_alike, general, special))
    return isinstance(general, fx.Node) or general == special
