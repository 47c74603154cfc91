"""Where a traced graph holds, from the tracer's own guards.

While tracing, torch notes each condition on a size that steered the code. Each is evaluated here at every size in
the range, so a branch at one length is found without having to sample that length.
"""

from __future__ import annotations

import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv

from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec, axes_of
from pipeline.errors import StageError
from pipeline.export.axes import Sizes
from pipeline.export.frames import format_frame, is_framework
from pipeline.export.size_grids import failing_sizes
from pipeline.export.torch_private import SizePrinter, shape_environment
from pipeline.store.tools import is_installed

#: Python goes through no more points than this: the ends, those around a guard's own constants, and a spread between.
_MOST_POINTS = 300_000
_MOST_PROBES = 8
#: The side of a user's branch that was not traced may hold more branches, so it is compared at more sizes.
_MOST_PROBES_OF_USERS = 64
#: Python makes these give a plain number. Beside each is what keeps a size dynamic.
_CONVERSIONS = {"int": "math.floor(...)", "float": "torch.sym_float(...)", "len": ".shape[0]"}

T = TypeVar("T")
Point = tuple[int, ...]
#: As `short_cuts.OtherSides.sizes_to_compare`.
OtherSide = Callable[[ExportedProgram, Sequence[Sizes]], list[Sizes] | None]


@dataclass(frozen=True)
class Probe:
    """Sizes at which a guard fails for what may be a harmless reason. The graph is compared with PyTorch there."""

    sizes: Sizes
    #: The line that set the guard; empty if it is torch's own.
    line: str
    users_code: bool


@dataclass(frozen=True)
class Domain:
    """The sizes that a component must accept."""

    ranges: Mapping[str, AxisRange]
    #: Axes whose sizes follow from other axes.
    derived: Sequence[str]
    observed: Sequence[Sizes]

    def groups(self, axes: Sequence[str]) -> list[list[str]]:
        """The axes, with those together whose sizes are tied to each other."""
        groups: list[list[str]] = []
        for axis in axes:
            tied = [group for group in groups if any(self._are_tied(axis, other) for other in group)]
            groups = [group for group in groups if group not in tied] + [[*itertools.chain(*tied), axis]]
        return groups

    def has_tied(self, axes: Sequence[str]) -> bool:
        """Whether some combinations of these axes' sizes never occur."""
        return any(self.ranges[axis].after in axes for axis in axes) or len(self.groups(axes)) < len(axes)

    def product(self, axes: Sequence[str], constants: Sequence[int] = ()) -> Iterator[Point]:
        """Every combination of sizes. If those are too many, the ends, those around some constants, and a spread."""
        sizes = [self.ranges[axis].sizes for axis in axes]
        if math.prod(map(len, sizes)) <= _MOST_POINTS:
            return self._fitting(axes, itertools.product(*sizes))
        share = int(_MOST_POINTS ** (1 / len(sizes))) // 2
        near = {constant + shift for constant in constants for shift in (-1, 0, 1)}
        thinned = (
            {
                *axis_sizes[:share],
                *axis_sizes[:: len(axis_sizes) // share + 1],
                axis_sizes[-1],
                *filter(axis_sizes.__contains__, near),
            }
            for axis_sizes in sizes
        )
        return self._fitting(axes, itertools.product(*map(sorted, thinned)))

    def _fitting(self, axes: Sequence[str], points: Iterator[Point]) -> Iterator[Point]:
        """Those at which no axis passes its `max` together with the one that it continues."""
        pairs = [
            (index, axes.index(after), self.ranges[axis].max)
            for index, axis in enumerate(axes)
            if (after := self.ranges[axis].after) and after in axes
        ]
        if not pairs:
            return points
        return (point for point in points if all(point[one] + point[other] <= most for one, other, most in pairs))

    def _are_tied(self, first: str, second: str) -> bool:
        """Axes that are free of each other were sampled with each at either end."""
        corners = itertools.product(*((self.ranges[axis].min, self.ranges[axis].max) for axis in (first, second)))
        seen = {(sizes[first], sizes[second]) for sizes in self.observed}
        return (first in self.derived or second in self.derived) and not seen.issuperset(corners)


def check_guards(
    name: str,
    program: ExportedProgram,
    inputs: Sequence[TensorSpec],
    domain: Domain,
    other_side: OtherSide | None = None,
) -> list[Probe]:
    """Refuse a graph that does not hold over the domain. Return the sizes that must be compared to be sure.

    With `other_side`, a branch that is taken where two sizes are equal may be one that only skips idle work.
    """
    values = input_values(program)
    if not domain.ranges:
        return []
    environment = values[0].fake_mode.shape_env
    symbols = axes_of_symbols(program, inputs)
    dimensions = [
        _Condition(size <= 1, symbols, domain) for size in _dimensions(program) if size.free_symbols <= set(symbols)
    ]
    probes: list[Probe] = []
    for expression, frame in _guards(environment):
        if not expression.free_symbols <= set(symbols):
            continue  # It is about a size that depends on values, which the graph computes as it runs.
        guard = _Condition(expression, symbols, domain)
        branch = frame if frame and not is_framework(frame.filename) else None
        # Torch and libraries take short cuts where a dimension is 1, and torch where two strides happen to be equal.
        harmless = _skips_resizing(expression, branch) if branch else isinstance(expression, sympy.Ne)
        failing = None if harmless else guard.failing(dimensions)
        if failing is None:
            failing = guard.failing_samples()
            if branch and not (failing or harmless or is_installed(branch.filename) or domain.has_tied(guard.axes)):
                raise _unproved(name, guard, branch)
        harmless = harmless or (not branch and len(failing) <= _MOST_PROBES)
        if not harmless and not all(guard.is_degenerate(point, dimensions) for point in failing):
            sizes = None
            if branch and other_side and isinstance(expression, sympy.Ne):
                sizes = other_side(program, [dict(zip(guard.axes, point, strict=True)) for point in failing])
            if not (branch and sizes):
                raise _refusal(name, guard, failing, branch, domain)
            probes += [Probe(compared, format_frame(branch), not is_installed(branch.filename)) for compared in sizes]
        if branch and len(domain.groups(guard.axes)) < len(guard.axes):
            # The engine accepts tied axes in any combination. One that PyTorch refuses too is no fault.
            failing = [point for point in guard.points(untied=True) if not guard.holds(*point)]
        if not failing:
            continue
        line, users_code = (format_frame(branch), not is_installed(branch.filename)) if branch else ("", False)
        points = spread(failing, _MOST_PROBES_OF_USERS if users_code else _MOST_PROBES)
        probes += [Probe(dict(zip(guard.axes, point, strict=True)), line, users_code) for point in points]
    probes.sort(key=lambda probe: (not probe.users_code, not probe.line))
    return [probe for index, probe in enumerate(probes) if all(probe.sizes != other.sizes for other in probes[:index])]


def path_of(
    program: ExportedProgram, inputs: Sequence[TensorSpec], domain: Domain
) -> tuple[set[str], Callable[[Sizes], bool]]:
    """The axes that steered a trace through the model's code, and a test of whether other sizes go the same way."""
    symbols = axes_of_symbols(program, inputs)
    conditions = []
    for expression, frame in _guards(input_values(program)[0].fake_mode.shape_env):
        is_branch = frame is not None and not is_framework(frame.filename)
        # Once the tracer has fixed a size, it notes no further branch on that.
        is_fixed = frame is None and isinstance(expression, sympy.Eq)
        if (is_branch or is_fixed) and expression.free_symbols <= set(symbols):
            conditions.append(_Condition(expression, symbols, domain))

    def is_on_path(sizes: Sizes) -> bool:
        return all(condition.holds(*map(sizes.__getitem__, condition.axes)) for condition in conditions)

    return {axis for condition in conditions for axis in condition.axes}, is_on_path


def branches_on_sizes(program: ExportedProgram) -> set[sympy.Basic]:
    """The conditions on its inputs' sizes that steered a trace through the model's code."""
    guards = _guards(shape_environment(program))
    return {expression for expression, frame in guards if frame is not None and not is_framework(frame.filename)}


def _skips_resizing(expression: sympy.Basic, branch: traceback.FrameSummary) -> bool:
    """Whether a guard is torchvision's test for an image that has the wanted size already."""
    if "torchvision" not in Path(branch.filename).parts:
        return False
    return isinstance(expression, sympy.Ne) and branch.name in ("resize", "resize_image")


def input_values(program: ExportedProgram) -> list[Any]:
    names = program.graph_signature.user_inputs
    return [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in names]


def function_of(
    expression: sympy.Basic, symbols: Mapping[sympy.Symbol, str], axes: Sequence[str]
) -> Callable[..., float]:
    """An expression over the tracer's symbols, as a function of the sizes of some axes."""
    # Symbols of one axis take one value. The source holds only what torch's own printer wrote.
    bound = ", ".join(f"{symbol}=point[{axes.index(symbols[symbol])}]" for symbol in expression.free_symbols)
    return eval(f"lambda *point: (lambda {bound}: {SizePrinter().doprint(expression)})()", dict(SYMPY_INTERP))


class _Condition:
    """An expression over the tracer's symbols, as a function of the axes that it mentions."""

    def __init__(self, expression: sympy.Basic, symbols: Mapping[sympy.Symbol, str], domain: Domain) -> None:
        self.expression = expression
        self.domain = domain
        self.axes = sorted({symbols[symbol] for symbol in expression.free_symbols})
        names = {str(symbol): axis for symbol, axis in symbols.items()}
        self.in_words = re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(expression))
        self._function = function_of(expression, symbols, self.axes)
        self._places = {symbol: self.axes.index(axis) for symbol, axis in symbols.items() if axis in self.axes}

    def holds(self, *point: int) -> bool:
        try:
            return bool(self._function(*point))
        except (ArithmeticError, ValueError):
            return False

    def points(self, *, untied: bool = False) -> Iterator[Point]:
        """Every combination of sizes. Unless `untied`, axes that are tied meet only as they were observed to."""
        constants = [abs(int(constant)) for constant in self.expression.atoms(sympy.Integer)]
        groups = [] if untied else [group for group in self.domain.groups(self.axes) if len(group) > 1]
        if not groups:
            return self.domain.product(self.axes, constants)
        free = [axis for axis in self.axes if not any(axis in group for group in groups)]
        seen = ({tuple(sizes[axis] for axis in group) for sizes in self.domain.observed} for group in groups)
        places = [[*itertools.chain(free, *groups)].index(axis) for axis in self.axes]
        rows = (sum(parts, ()) for parts in itertools.product(self.domain.product(free, constants), *seen))
        return iter(sorted(tuple(row[place] for place in places) for row in rows))

    def failing_samples(self) -> list[Point]:
        return [point for point in self.points() if not self.holds(*point)]

    def failing(self, dimensions: Sequence[_Condition]) -> list[Point] | None:
        """Points at which it fails, from a search of all of them; `None` if they cannot all be searched.

        Unless all those are degenerate, the result has one that is not.
        """
        ranges = [self.domain.ranges[axis].sizes for axis in self.axes]
        if math.prod(map(len, ranges)) <= _MOST_POINTS:
            return self.failing_samples()
        if self.domain.has_tied(self.axes):
            return None
        excuses = [dimension.expression for dimension in dimensions if set(dimension.axes) <= set(self.axes)]
        found = failing_sizes(self.expression, self._places, ranges, excuses)
        # A refusal tells from the samples where the branch lies.
        return sorted({*found, *self.failing_samples()}) if found else found

    def is_degenerate(self, point: Point, dimensions: Sequence[_Condition]) -> bool:
        """Whether some tensor of the graph has a dimension of 1 at this point that it does not have in general."""
        sizes = dict(zip(self.axes, point, strict=True))
        return any(
            set(dimension.axes) <= set(sizes) and dimension.holds(*map(sizes.__getitem__, dimension.axes))
            for dimension in dimensions
        )


def axes_of_symbols(program: ExportedProgram, inputs: Sequence[TensorSpec]) -> dict[sympy.Symbol, str]:
    """Each symbol's axis, also where the tracer has since replaced the symbol with a number or another symbol."""
    symbols = {}
    for symbol, sources in input_values(program)[0].fake_mode.shape_env.var_to_sources.items():
        for source in sources:
            position = getattr(getattr(source, "base", None), "index", None)
            index = getattr(source, "idx", None)
            if isinstance(position, int) and index is not None and source.prop.name == "SIZE":
                symbols[symbol] = str(inputs[position].shape[index])
    if unknown := set(axes_of(inputs)) - set(symbols.values()):
        raise StageError(
            f"torch {torch.__version__} does not tell what it assumed of {', '.join(sorted(unknown))}, so the "
            "graph's range cannot be established. Install the version of torch that constraints.txt names."
        )
    return symbols


def _guards(environment: ShapeEnv) -> Iterator[tuple[sympy.Basic, traceback.FrameSummary | None]]:
    for guard in environment.guards:
        frame = guard.sloc.framework_loc
        yield guard.expr, frame if isinstance(frame, traceback.FrameSummary) else None
    for assertion in itertools.chain(*environment.deferred_runtime_asserts.values()):
        yield assertion.expr, None
    # Whatever else the tracer came to assume shows in these.
    for symbol, replacement in environment.replacements.items():
        yield sympy.Eq(symbol, replacement, evaluate=False), None
    for symbol, bounds in environment.var_to_range.items():
        if isinstance(bounds.lower, sympy.Integer):
            yield sympy.Ge(symbol, bounds.lower, evaluate=False), None
        if isinstance(bounds.upper, sympy.Integer):
            yield sympy.Le(symbol, bounds.upper, evaluate=False), None


def _dimensions(program: ExportedProgram) -> set[sympy.Expr]:
    values = (node.meta.get("val") for node in program.graph.nodes)
    sizes: Iterator[int | torch.SymInt] = (
        size for value in values if isinstance(value, torch.Tensor) for size in value.shape
    )
    return {size.node.expr for size in sizes if not isinstance(size, int) and size.node.expr.free_symbols}


def spread(points: Sequence[T], most: int) -> list[T]:
    """At most so many of the points, evenly from the first to the last."""
    if len(points) <= most:
        return list(points)
    return [points[index * (len(points) - 1) // (most - 1)] for index in range(most)]


def _unproved(name: str, guard: _Condition, branch: traceback.FrameSummary) -> StageError:
    spans = " and ".join(f"{axis} {guard.domain.ranges[axis]}" for axis in guard.axes)
    return StageError(
        f"{name} cannot be exported for {spans}: a branch cannot be evaluated at all of those sizes.\n"
        f"  {format_frame(branch)}",
        "Narrow the range under `axes`, or write the branch with torch.where.",
    )


def _refusal(
    name: str, guard: _Condition, failing: Sequence[Point], branch: traceback.FrameSummary | None, domain: Domain
) -> StageError:
    axis = guard.axes[0]
    usual = domain.ranges[guard.axes[0]].opt
    every = list(guard.points())
    holding = sorted(set(every) - set(failing))
    example = ", ".join(f"{failing_axis}={size}" for failing_axis, size in zip(guard.axes, failing[0], strict=True))
    fault = f"it behaves differently at {example}" + (" and other sizes" * (len(failing) > 1))
    setting = ""
    code = "write the branch with torch.where"
    where = format_frame(branch) if branch else f"an operation of torch needs {guard.in_words}"
    swaps = [f"{new} for {old}(...)" for old, new in _CONVERSIONS.items() if re.search(rf"(?<![\w.]){old}\(", where)]
    if (swaps and isinstance(guard.expression, sympy.Eq)) or (len(guard.axes) == 1 and len(holding) == 1):
        fault = f"it turns {' and '.join(guard.axes)} into a Python number, which would be baked into the graph"
        setting = f"Give axes.{' and axes.'.join(guard.axes)} the same min and max"
        code = f"write {' and '.join(swaps)}" if swaps else "compute with tensors in place of that number"
    elif len(guard.axes) == 1 and (failing[-1] < holding[0] or holding[-1] < failing[0]):
        edge = min(failing[-1], holding[-1])[0]
        fault = f"it behaves differently above {edge}"
        above = edge + domain.ranges[axis].step
        setting = f"Set axes.{axis}.max to {edge}" if usual <= edge else f"Set axes.{axis}.min to {above}"
    elif len(guard.axes) == 1 and (steps := _in_steps(domain.ranges[axis], failing, holding)):
        setting = f"Set axes.{axis} to {{min: {steps.min}, opt: {steps.opt}, max: {steps.max}, step: {steps.step}}}"
    if not setting or axis in domain.derived:
        setting = "Narrow the range under `axes`"
    if axis == BATCH:
        setting = "Narrow batch_size, or give it one size"
    spans = " and ".join(f"{spanned} {domain.ranges[spanned]}" for spanned in guard.axes)
    return StageError(f"{name} cannot be exported for {spans}: {fault}.\n  {where}", f"{setting}, or {code}.")


def _in_steps(axis: AxisRange, *sides: Sequence[Point]) -> AxisRange | None:
    """A range at even steps over the whole axis whose sizes lie on one side of a branch, if there is one."""
    for side in sorted(sides, key=lambda side: (axis.opt,) not in side):
        sizes = [size for (size,) in side]
        if len(sizes) > 1:
            opt = min(sizes, key=lambda size: abs(size - axis.opt))
            if list((steps := axis._replace(opt=opt).in_steps(sizes[1] - sizes[0])).sizes) == sizes:
                return steps
    # A feature pyramid runs at several sizes in each period. Whole periods from the usual size stay on its side.
    usual_side = {size for side in sides if (axis.opt,) in side for (size,) in side}
    for step in range(2 * axis.step, axis.opt + 1, axis.step):
        steps = axis.in_steps(step)
        if axis.opt % step == 0 and len(steps.sizes) > 2 and usual_side.issuperset(steps.sizes):
            return steps
    return None
