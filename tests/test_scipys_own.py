"""SciPy's own tests of its fits, run from its installed package with our functions in place."""

import re
import subprocess
import sys
from pathlib import Path

import scipy.optimize

PLUGIN = """
import scipy.optimize, thalweg.scipy

for name in ("least_squares", "curve_fit", "fmin_l_bfgs_b"):
    setattr(scipy.optimize, name, getattr(thalweg.scipy, name))
scipy.optimize._minpack_py.curve_fit = thalweg.scipy.curve_fit
"""
FILES = "test_least_squares.py", "test_minpack.py", "test_optimize.py"
CHOSEN = "(test_least_squares and not (TestDogbox or TestLM)) or TestCurveFit or test_l_bfgs_b"
DELIBERATE = {  # each is in docs/scipy.md
    "options without effect are not checked": """
        test_exact_tr_solver test_wrong_parameters test_linear_operator test_x_scale_jac_scale
        test_error_raised_when_all_tolerances_below_eps test_small_tolerances_for_lm test_bounds""",
    "more is taken": """
        test_fun_wrong_dimensions test_jac_wrong_dimensions test_data_point_number_validation""",
    "a fit ends where the value can show no more": """
        test_options test_x_scale_options test_basic test_rosenbrock_bounds test_gh4555b""",
    "the calls differ": "test_full_result test_fp32_gh12991 test_l_bfgs_b",
    "only undetermined parameters get infinity, and always": "test_pcov test_gh4555",
    "errors are worded anew": "test_nan_policy_1d test_nan_policy_2d test_nan_policy_2_3d",
    "MINPACK's factors are not returned": "test_full_output",
}


def test_only_the_deliberate_differences_fail(tmp_path):
    (tmp_path / "swap.py").write_text(PLUGIN)
    (tmp_path / "swap.ini").write_text("[pytest]")
    paths = (Path(scipy.optimize.__file__).parent / "tests" / file for file in FILES)
    options = "-q", "-rf", "--tb=short", "-p", "swap", "-p", "no:cacheprovider", "-k", CHOSEN
    command = sys.executable, "-m", "pytest", "-c", "swap.ini", "--noconftest", *options, *paths
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = (line for line in report.splitlines() if line.startswith("FAILED"))
    failed = {line.split("::")[-1].split("[")[0].split()[0] for line in lines}
    assert int(re.search(r"(\d+) passed", report)[1]) > 60, report
    assert failed <= set(" ".join(DELIBERATE.values()).split()), report
