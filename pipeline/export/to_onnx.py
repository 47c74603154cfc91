"""A traced program to ONNX nodes, through `torch.onnx.export` and the table of fixes in `operators`."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram

from pipeline import patches
from pipeline.export import torch_onnx_private, torch_private
from pipeline.export.operators.table import Fix, fixes

logger = logging.getLogger(__name__)

#: Opset 23's attention can crash TensorRT's builder, and TensorRT 10 is only sure to know 20.
OPSET = 20

_aten = torch.ops.aten
#: Operators that torch always decomposes because they may return a view. Their translations serve as well.
_VIEWS = (_aten.reshape, _aten.expand_as, _aten.view_as, _aten.flatten, _aten.unflatten, _aten.mT)
_COPIES = (_aten.contiguous, _aten.detach, _aten.alias, _aten.lift_fresh_copy, _aten.to, _aten.type_as)
_SYNONYMS = {_aten.__and__.Tensor: _aten.bitwise_and.Tensor, _aten.__or__.Tensor: _aten.bitwise_or.Tensor}


@contextlib.contextmanager
def substitutes() -> Iterator[None]:
    """Put the table's substitutes in place. The model must be traced under this."""

    def bound(fix: Fix, original: Callable[..., object]) -> Callable[..., object]:
        # Unlike a `partial`, a function becomes a method where it stands in for one. It keeps the signature, by
        # which a component's arguments are named.
        return functools.wraps(original, updated=())(lambda *args, **kwargs: fix.function(original, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for fix in fixes("substitute"):
            for patch in fix.operators:
                stack.enter_context(patches.applied(patch, functools.partial(bound, fix)))
        yield


def translate(program: ExportedProgram) -> ir.Model:
    """The program in ONNX. Its graph is edited on the way, and its guards may grow."""
    translations = {operator: fix.function for fix in fixes("translation") for operator in fix.operators}
    with torch_onnx_private.decomposing_with(_decomposed):
        # The optimizer would delete a `+ 1e-8`, and fold weights into constants.
        exported = torch.onnx.export(
            program, opset_version=OPSET, optimize=False, custom_translation_table=translations, verbose=False
        )
    assert exported is not None
    return exported.model


def _decomposed(program: ExportedProgram, registry: torch_onnx_private.LazyRegistry, **_: object) -> ExportedProgram:
    rewrites: dict[object, list[Fix]] = {}
    for fix in fixes("rewrite"):
        for operator in _operators_of(fix):
            rewrites.setdefault(operator, []).append(fix)

    def retraced(program: ExportedProgram) -> ExportedProgram:
        stock = torch_onnx_private.stock_decompositions(registry)
        ours = {
            operator: functools.partial(_rewrite, candidates, stock.get(operator))
            for operator, candidates in rewrites.items()
        }
        program.graph_module.recompile()
        # Given examples, it would run its guards as Python, where each `min` of sizes becomes a branch of its own.
        program.example_inputs = None
        return _cleaned(program.run_decompositions(stock | ours))

    # Attention's result has other strides in each pass of the tracer, so a view of it may hold in only one.
    for node in _cleaned(program).graph.find_nodes(op="call_function", target=_aten.view.default):
        node.target = _aten.reshape.default
    if not _made_ready(program.graph, registry, rewrites):
        program = retraced(program)
    for fix in fixes("graph edit"):
        graphs = [graph for graph in _graphs(program) if any(node.target in fix.operators for node in graph.nodes)]
        with torch_private.symbolic_mode(program):
            stale = [fix.function(graph) for graph in graphs]
        if any(stale):
            program = retraced(program)
    return program


def _operators_of(fix: Fix) -> Iterator[object]:
    """One that is given by its name exists only if the model has imported its library."""
    for operator in fix.operators:
        if not isinstance(operator, str):
            yield operator
            continue
        library, _, name = operator.partition("::")
        if hasattr(getattr(torch.ops, library), name):
            yield getattr(getattr(torch.ops, library), name).default


def _rewrite(candidates: list[Fix], stock: Callable[..., object] | None, /, *args: object, **kwargs: object) -> object:
    for fix in candidates:
        if fix.applies(*args, **kwargs) and (result := fix.function(*args, **kwargs)) is not NotImplemented:
            return result
    return stock(*args, **kwargs) if stock else NotImplemented


def _graphs(program: ExportedProgram) -> list[fx.Graph]:
    return [module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]


def _cleaned(program: ExportedProgram) -> ExportedProgram:
    """The program without its assertions, which ONNX lacks."""
    for graph in _graphs(program):
        for node in graph.nodes:
            # Torch 2.13 can leave the node that reads a value-dependent size out of its operand's users.
            for operand in node.all_input_nodes:
                operand.users.setdefault(node)
            if str(node.target).startswith(("aten._assert_", "aten.sym_constrain_range")):
                graph.erase_node(node)
    return program


def _made_ready(graph: fx.Graph, registry: torch_onnx_private.LazyRegistry, rewrites: dict[object, list[Fix]]) -> bool:
    """Make a graph ready for translation without a second trace, if it needs no more than its copies made plain."""
    graph.eliminate_dead_code()
    copies = []
    for node in graph.nodes:
        node.target = _SYNONYMS.get(node.target, node.target)
        packet = getattr(node.target, "overloadpacket", None)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        if node.op in ("placeholder", "output"):
            continue
        if any(fix.applies(*args, **kwargs) for fix in rewrites.get(node.target, ())):
            is_ready = False
        elif packet in _COPIES or (packet is _aten.dropout and not (args[1] and args[2])):
            is_ready = not (args[0].is_complex() or node.meta["val"].is_complex())
            copies.append(node)
        else:
            # Through strides, an operation would see memory in a way that copies do not keep.
            is_ready = node.target in registry and packet is not _aten.as_strided
            is_ready &= packet in _VIEWS or not torch_private.needs_decomposing(node.target)
        if not is_ready:
            logger.debug("%s needs a second trace", node.target)
            return False
    for node in copies:
        dtype = node.meta["val"].dtype
        source = node.args[0]
        is_cast = dtype != source.meta["val"].dtype
        node.target = _aten._to_copy.default if is_cast else _aten.clone.default
        node.args = (source,)
        node.kwargs = {"dtype": dtype} if is_cast else {}
    return True
