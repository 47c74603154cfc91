"""The recipe's entry point. Importing it imports neither torch nor onnx."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from pipeline.contract.files import Span
from pipeline.errors import InputError
from pipeline.family.protocol import Family
from pipeline.family.source import Source
from pipeline.family.subject import Subject


def locate(source: Source) -> Source:
    from pipeline.backends import graphs

    model = source.model
    path = Path(source.model.path or "")
    if not (path.is_absolute() and path.is_file()):
        raise InputError(f"the ONNX file {model.path} does not exist.", "Check the path.")
    if model.factory or model.weights or model.args or source.config.components:
        raise InputError(
            "an ONNX file is one component, with its own weights.",
            "Remove model.factory, model.weights, model.args and `components`.",
        )
    places = [place for _, place in graphs.external_tensors(graphs.read_graph(path.name, Span.of(path)))]
    for place in places:
        side = path.parent / place["location"]
        if ".." in Path(place["location"]).parts or Path(place["location"]).is_absolute():
            raise InputError(f"{path.name} keeps weights outside its folder, in {side}.", "Save them beside it.")
        if not side.is_file() or side.stat().st_size < int(place.get("offset", 0)) + int(place.get("length", 0)):
            raise InputError(f"{path.name} keeps weights in {side}, which is missing or truncated.", "Copy it again.")
    files = [path, *sorted({path.parent / place["location"] for place in places})]
    return dataclasses.replace(source, files={"graph or weights": files}, complete=True)


def load(source: Source) -> Subject:
    from pipeline.recipes.onnx.subject import load

    return load(source)


FAMILY = Family(load, locate=locate, suffixes=(".onnx",), loads_for_quantization=True)
