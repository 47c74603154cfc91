"""Seeded random models, each compared with PyTorch at every length. A few may be refused, and none may be wrong."""

import pytest
import torch

from pipeline.errors import StageError, VerificationError
from tests.export import random_models
from tests.export.workbench import run_module

GROUP = 20


def refusals_among(seeds, folder):
    refusals = []
    for seed in seeds:
        source, axis = random_models.draw(seed)
        (own := folder / str(seed)).mkdir()
        torch.manual_seed(seed)
        print(f"seed {seed}, lengths {axis}:\n{source}")
        try:
            exported = run_module(own, random_models.load(source, own), axes={"length": axis})
        except (StageError, VerificationError) as error:
            refusals.append(f"seed {seed}: {error}")
            continue
        for size in range(axis["min"], axis["max"] + 1):
            exported.assert_matches(length=size)
    return refusals


def test_a_few_random_models_build_and_are_right_at_every_length(tmp_path):
    assert refusals_among(range(4), tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, GROUP))
def test_no_random_model_is_wrong_and_few_are_refused(tmp_path, first):
    refusals = refusals_among(range(first, first + GROUP), tmp_path)
    assert len(refusals) <= GROUP // 10, "\n".join(refusals)
