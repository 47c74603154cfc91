"""A condition on sizes is evaluated at every combination, however few of them fail it."""

import itertools

import pytest
import sympy
from torch.utils._sympy import functions

from pipeline.errors import StageError
from pipeline.export import guards, size_grids
from pipeline.export.guards import function_of
from pipeline.export.size_grids import failing_sizes
from tests.export.workbench import Formula, run_module, two_sequences

HEIGHT, WIDTH = sympy.symbols("s1 s2", integer=True, positive=True)
PLACES = {HEIGHT: 0, WIDTH: 1}
RATIO = functions.IntTrueDiv(HEIGHT, WIDTH)
CONDITIONS = {
    "integers": sympy.Ne(functions.FloorDiv(HEIGHT * 7, functions.Max(HEIGHT, WIDTH)), functions.PythonMod(WIDTH, 9)),
    "logic": sympy.Or(RATIO < 1.5, sympy.Not(sympy.And(HEIGHT > 20, functions.Min(HEIGHT, WIDTH, 12) < 12))),
    "halves": sympy.Ne(functions.RoundToInt(RATIO), 2),
    "floats": functions.TruncToInt(functions.ToFloat(HEIGHT) * 0.7) > functions.CeilToInt(RATIO),
}


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_the_failing_sizes_are_those_that_python_finds(condition, monkeypatch):
    monkeypatch.setattr(size_grids, "_BLOCK", 100)
    ranges = [range(1, 40), range(2, 60, 2)]
    holds = function_of(condition, {HEIGHT: "height", WIDTH: "width"}, ["height", "width"])
    expected = [point for point in itertools.product(*ranges) if not holds(*point)]
    assert expected
    assert failing_sizes(condition, PLACES, ranges) == expected


def test_one_failure_with_no_excuse_is_found_among_many_that_have_one():
    condition = sympy.And(WIDTH > 300, sympy.Ne(HEIGHT * WIDTH, 401 * 409))
    assert (401, 409) in failing_sizes(condition, PLACES, [range(1, 500)] * 2, [WIDTH <= 300])


def test_a_users_branch_that_cannot_be_evaluated_at_every_size_is_refused(tmp_path, monkeypatch):
    def never_branches(_, x, y):
        return x + y.mean() if x.shape[1] * y.shape[1] != 59 * 61 else x

    monkeypatch.setattr(guards, "_MOST_POINTS", 100)
    monkeypatch.setattr(size_grids, "MOST_COMBINATIONS", 1000)
    axes = {"length": {"min": 2, "opt": 9, "max": 60}, "other": {"min": 2, "opt": 14, "max": 100, "step": 2}}
    with pytest.raises(StageError, match=r"cannot be evaluated at all of those sizes\.\n  test_size_grids\.py"):
        run_module(tmp_path, Formula(never_branches), two_sequences, axes, engine=False)
