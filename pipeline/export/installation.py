"""Whether the exporter's libraries are installed. The distribution enginesmith-runtime comes without them."""

from __future__ import annotations

from pipeline.errors import InputError
from pipeline.store import tools

#: The least version of each, as in pyproject.toml. A robot may well have older ones.
LIBRARIES = {"torch": "2.11", "onnxscript": "0.7.2", "onnx-ir": "0.2", "transformers": "5.5.4", "onnxruntime": "1.22"}
REMEDY = (
    "Install the distribution enginesmith, in an environment of its own: `pip install .` in a checkout. "
    "Here, `enginesmith build --steps build,verify`, given no model, builds an onnx/ folder that was exported there."
)


def unmet() -> list[str]:
    """What the exporter needs and this environment lacks, in words."""
    if tools.version("enginesmith"):
        return []  # pip has seen to them.
    found = tools.versions(*LIBRARIES)
    return [
        f"{name} {least} or later ({f'this is {found[name]}' if name in found else 'not installed'})"
        for name, least in LIBRARIES.items()
        if tools.numbers(found.get(name, "")) < tools.numbers(least)
    ]


def assert_installed(purpose: str) -> None:
    if lacking := unmet():
        raise InputError(f"{purpose} needs the exporter, which needs {', '.join(lacking)}.", REMEDY)
