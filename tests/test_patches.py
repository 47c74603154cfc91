"""Patches of other libraries have one home, and fail loudly when what they patch is gone."""

import dataclasses
import importlib.util
import math
import re
from pathlib import Path

import pytest
import torch

from pipeline import patches
from pipeline.errors import StageError
from pipeline.export import to_onnx
from pipeline.patches import Patch


def test_the_installed_libraries_have_every_place():
    declared = [value for value in vars(patches).values() if isinstance(value, Patch)]
    if importlib.util.find_spec("lerobot"):
        declared += patches.FLOW_NETWORKS.values()
    if not importlib.util.find_spec("torchvision"):
        declared = [patch for patch in declared if not patch.places[0].startswith("torchvision")]
    for patch in declared:
        always = dataclasses.replace(patch, only_if_imported=False)
        assert len(patches.attributes_of(always)) == len(patch.places)


def test_a_patch_ends_with_its_block_also_after_an_error():
    with pytest.raises(KeyError), patches.applied(patches.SQRT, lambda sqrt: lambda number: -sqrt(number)):
        assert math.sqrt(4) == -2
        raise KeyError
    assert math.sqrt(4) == 2


def test_a_trace_fails_when_a_function_that_it_replaces_is_gone(monkeypatch):
    eye = torch.eye
    monkeypatch.delattr(torch, "linspace")
    with pytest.raises(StageError, match=r"has no torch\.linspace") as raised, to_onnx.substitutes():
        pass
    assert patches.LINSPACE.needed_by in raised.value.remedy
    assert torch.eye is eye


def test_a_module_that_is_gone_is_named():
    with pytest.raises(StageError, match=r"has no torch\.moved\.function"):
        patches.attributes_of(Patch(("torch.moved:function",), "torch 2.13", ""))


def test_no_other_file_patches_a_library_or_imports_torchs_private_modules():
    pattern = re.compile(r"^\s*(from|import) (unittest|torch\S*(\._| import _))", re.MULTILINE)
    files = Path(patches.__file__).parent.rglob("*.py")
    assert {path.name for path in files if pattern.search(path.read_text("utf-8"))} == {
        "patches.py",
        "torch_onnx_private.py",
        "torch_private.py",
    }
