"""SciPy's own tests of its fits, run from its installed package with our functions in place."""

import subprocess
import sys
from pathlib import Path

import pytest
import scipy.optimize

PLUGIN = """
import scipy.optimize, thalweg.scipy

for name in ("least_squares", "curve_fit", "fmin_l_bfgs_b"):
    setattr(scipy.optimize, name, getattr(thalweg.scipy, name))
scipy.optimize._minpack_py.curve_fit = thalweg.scipy.curve_fit
"""
CHOSEN = {
    "test_least_squares.py": "not TestDogbox and not TestLM",
    "test_minpack.py": "TestCurveFit",
    "test_optimize.py": "test_l_bfgs_b",
}
DELIBERATE = {}


@pytest.mark.parametrize("file", CHOSEN)
def test_only_the_deliberate_differences_fail(file, tmp_path):
    (tmp_path / "swap.py").write_text(PLUGIN)
    path = Path(scipy.optimize.__file__).parent / "tests" / file
    options = "-q", "-rf", "--tb=short", "-p", "swap", "-p", "no:cacheprovider", "-k", CHOSEN[file]
    command = sys.executable, "-m", "pytest", "-c", "swap.ini", "--noconftest", *options, path
    (tmp_path / "swap.ini").write_text("[pytest]")
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = (line for line in report.splitlines() if line.startswith("FAILED"))
    failed = {line.split("::")[-1].split("[")[0].split()[0] for line in lines}
    assert " passed" in report, report
    assert failed == set(DELIBERATE.get(file, "").split()), report
