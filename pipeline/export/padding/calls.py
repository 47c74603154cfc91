"""One call of an operator on padded tensors, and the table from an operator's name to its rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor, fx

from pipeline.export import torch_private
from pipeline.export.intervals import name_of, value_of
from pipeline.export.operators.edits import operand_of
from pipeline.export.padding.sizes import SYMBOLIC, NoRule, Sizes, formula_of
from pipeline.export.padding.tensors import Padded

#: A rule gives a `Padded` for a result with a new size. That of a plain tensor follows from the old trace.
Rule = TypeVar("Rule", bound=Callable[["Call"], object])
RULES: dict[str, Callable[[Call], object]] = {}
#: The rule for all operators that torch tags as pointwise.
POINTWISE = "pointwise"


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Enter a function as the rule of some operators, for all their overloads. It may raise `NoRule`."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return enter


def rule_of(operator: Any) -> Callable[[Call], object] | None:
    name = getattr(getattr(operator, "overloadpacket", None), "__name__", "")
    if torch.Tag.pointwise in getattr(operator, "tags", ()):
        name = POINTWISE
    return RULES.get(name)


@dataclass
class Replay:
    """What the calls of one run of a graph share."""

    #: Each operator with those of its indices that are known to be neither negative nor too great.
    safe_indices: Collection[tuple[fx.Node, fx.Node]]
    #: Whether the model branches on whether something was found. It then does not come to what fails on no rows.
    has_branches: bool
    values: dict[fx.Node, Any] = field(default_factory=dict)
    sizes: Sizes = field(default_factory=Sizes)
    #: For each mask that has selected rows, where it is set.
    places: dict[fx.Node, Padded] = field(default_factory=dict)

    def padded(self, node: fx.Node) -> Padded:
        counts = {}
        for dim, formula in enumerate(shape_of(node)):
            if self.sizes.is_counted(formula):
                counts[dim] = self.sizes.value(formula)
        return Padded(self.values[node], counts)

    def is_count(self, operand: object) -> bool:
        """Whether an operand is a number that depends on how many rows there are."""
        return isinstance(value_of(operand), SYMBOLIC) and self.sizes.is_counted(formula_of(value_of(operand)))

    def require_rows(self, count: Tensor) -> None:
        if not self.has_branches:
            require(count > 0, "a selection must not be empty")


@dataclass(frozen=True)
class Call:
    """A node of the old trace. Its arguments go by their names in the operator's schema."""

    node: fx.Node
    replay: Replay

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def arguments(self) -> Mapping[str, Any]:
        """As the node has them, with the defaults of the rest."""
        return torch_private.named_arguments(self.node)

    @property
    def has_new_size(self) -> bool:
        return bool(self.node.meta.get("unbacked_bindings"))

    def operand(self, name: str = "") -> Padded:
        """A tensor among the arguments; without a name, the first."""
        return self.replay.padded(self.arguments[name] if name else operand_of(self.node, 0))

    def number(self, name: str) -> Any:
        """The true value of a number among the arguments, which is a tensor if it is a count."""
        return fx.map_arg(self.arguments[name], self._true_value)

    def dim(self, default: int = 0) -> int:
        """The argument `dim`, counted from the front of the first operand."""
        return int(self.arguments.get("dim", default)) % max(self.operand().tensor.ndim, 1)

    def dims(self) -> list[int]:
        return dims_of(self.node)

    def run(self, first: object = None, /, **changed: object) -> Any:
        """Call the operator on the padded tensors, with its first argument or others changed.

        Raises:
            NoRule: It has a count as an argument that takes no tensor, and that is not the shape of its result.
        """
        names = list(self.arguments)
        if first is not None:
            changed[names[0]] = first
        given = dict(zip(names, self.node.args, strict=False)) | self.node.kwargs
        operator: Any = self.node.target
        values: dict[str, object] = {}
        for name, argument in given.items():
            if name in changed:
                continue
            if name in ("size", "shape"):
                values[name] = fx.map_arg(argument, self._bound)
                continue
            values[name] = fx.map_arg(argument, self._true_value)
            if any(map(self.replay.is_count, argument if isinstance(argument, list | tuple) else [argument])):
                if name not in ("self", "other", "value", "exponent"):
                    raise NoRule
                operator = operator.overloadpacket  # Another overload takes a tensor there.
        values |= changed
        positional = [values.pop(name) for name in names[: len(self.node.args)]]
        return operator(*positional, **values)

    def _true_value(self, node: fx.Node) -> Any:
        if self.replay.is_count(node):
            return self.replay.sizes.value(formula_of(value_of(node)))
        return self.replay.values[node]

    def _bound(self, node: fx.Node) -> Any:
        return self.replay.sizes.bound(formula_of(value_of(node)))


def shape_of(node: fx.Node) -> list[sympy.Basic]:
    return [formula_of(size) for size in value_of(node).shape]


def dims_of(reduction: fx.Node) -> list[int]:
    """The dimensions that a reduction reads across."""
    rank = value_of(operand_of(reduction, 0)).ndim
    arguments = torch_private.named_arguments(reduction)
    dims = arguments.get("dim", arguments.get("dims"))
    if isinstance(dims, int):
        dims = [dims]
    return [dim % rank for dim in dims] if dims and rank else list(range(rank))


def require(condition: Tensor, message: str) -> None:
    """Have the graph fail where PyTorch would."""
    torch.ops.aten._assert_async.msg(condition, message)
