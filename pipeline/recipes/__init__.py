"""Recipes say what a model is: where its files are, how it loads, and how it is called. They know no backend.

A package adds one through the entry point group `enginesmith.recipes`. That names `load`, a function from a `Source`
to a `Subject`, or a module that has it, and perhaps `recognizes`, `locate`, `MODELS` and `WIRINGS`.
"""

from pipeline.export.subject import Axis, Part, Subject
from pipeline.recipes.source import Source

__all__ = ["Axis", "Part", "Source", "Subject"]
