"""`einsum`. TensorRT takes small letters, one or two operands of floats, no diagonal and no broadcasting."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.export.operators.table import rewrite

#: A letter, or for a dimension within an ellipsis its place from the ellipsis's end.
Label = str | int
Term = tuple[Tensor, list[Label]]


def _is_unusual(equation: str, tensors: Sequence[Tensor], **_: object) -> bool:
    if not re.fullmatch(r"[a-z]+,[a-z]+->[a-z]+", equation) or not tensors[0].is_floating_point():
        return not any(tensor.is_complex() for tensor in tensors)
    terms, _result = _parsed(equation, tensors)
    simplified = [_simplified(labels, tensor.shape, terms) for tensor, labels in terms]
    return any(kept != labels for kept, (_tensor, labels) in zip(simplified, terms, strict=True))


@rewrite(torch.ops.aten.einsum.default, when=_is_unusual)
def einsum(equation: str, tensors: Sequence[Tensor], **_: object) -> Tensor:
    """Any other form becomes a chain of those, from left to right."""
    given, result = _parsed(equation, tensors)
    terms = [_without_repeats(tensor, labels, given) for tensor, labels in given]
    product = terms.pop(0)
    while terms:
        factor = terms.pop(0)
        needed = [*result, *(label for _tensor, labels in terms for label in labels)]
        product = _product(_summed(product, needed + factor[1]), _summed(factor, needed + product[1]), needed)
    tensor, labels = _summed(product, result)
    dtype = tensors[0].dtype if len(tensors) > 1 else torch.promote_types(tensors[0].dtype, tensor.dtype)
    return tensor.permute([labels.index(label) for label in result]).to(dtype).clone()


def _parsed(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Term], list[Label]]:
    """Each operand with a label for each of its dimensions, and the labels of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")

    def labels_of(subscripts: str, unnamed: int) -> list[Label]:
        before, ellipsis, after = subscripts.partition("...")
        return [*before, *range(-unnamed if ellipsis else 0, 0), *after]

    operands = list(zip(tensors, inputs.split(","), strict=True))
    unnamed = [tensor.ndim - len(subscripts.replace("...", "")) for tensor, subscripts in operands]
    terms = [(tensor, labels_of(text, count)) for (tensor, text), count in zip(operands, unnamed, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in string.ascii_letters if inputs.count(letter) == 1))
    return terms, labels_of(output, max(unnamed))


def _simplified(labels: Sequence[Label], shape: Sequence[int], terms: Sequence[Term]) -> list[Label]:
    """An operand's labels, once each, and without those along which it is broadcast."""
    longer = {
        label
        for tensor, others in terms
        for label, size in zip(others, tensor.shape, strict=True)
        if not statically_known_true(size == 1)
    }
    sizes = dict(zip(labels, shape, strict=True))
    return [label for label, size in sizes.items() if not (label in longer and statically_known_true(size == 1))]


def _without_repeats(tensor: Tensor, labels: Sequence[Label], terms: Sequence[Term]) -> Term:
    kept = _simplified(labels, tensor.shape, terms)
    labels = list(labels)
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            tensor = tensor.diagonal(0, first, second)
            labels = [*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], label]
        if label not in kept:
            tensor = tensor.squeeze(labels.index(label))
            labels.remove(label)
    return tensor, labels


def _summed(term: Term, needed: Sequence[Label]) -> Term:
    tensor, labels = term
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return tensor.sum(dims) if dims else tensor, [label for label in labels if label in needed]


def _product(left: Term, right: Term, needed: Sequence[Label]) -> Term:
    labels = list(dict.fromkeys([*left[1], *right[1]]))
    kept = [label for label in labels if label in needed]
    if left[0].is_floating_point() and kept and kept != labels:
        letters = dict(zip(labels, string.ascii_lowercase, strict=False))
        first, second, result = ("".join(map(letters.__getitem__, side)) for side in (left[1], right[1], kept))
        return torch.einsum(f"{first},{second}->{result}", left[0], right[0]), kept
    return _summed((_aligned(left, labels) * _aligned(right, labels), labels), needed)


def _aligned(term: Term, labels: Sequence[Label]) -> Tensor:
    """The operand with a dimension for each of these labels, in their order."""
    tensor, own = term
    tensor = tensor.permute([own.index(label) for label in labels if label in own])
    for dim, label in enumerate(labels):
        if label not in own:
            tensor = tensor.unsqueeze(dim)
    return tensor
