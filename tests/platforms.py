"""Run the smoothing job and the core tests on other platforms, from Debian: `make platforms`.

Windows CPython runs under Wine, and aarch64 under qemu. Both Pythons come from conda-forge.
"""

import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build/platforms"
PYTHON = (ROOT / ".python-version").read_text().strip()
PACKAGES = [
    f"{name}=={version(name)}"
    for name in (
        "filelock",
        "greenlet",
        "llvmlite",
        "numba",
        "numpy",
        "safetensors",
        "scipy",
        "tqdm",
    )
] + ["colorama", "hypothesis", "pandas", "pytest", "pytest-xdist", "tzdata"]
DEBIAN = {
    "wine": ["wine", "wine64"],
    "qemu-aarch64-static": ["qemu-user-static"],
    "x86_64-w64-mingw32-ld": ["binutils-mingw-w64-x86-64"],
}
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider"


def run(*command, **environment):
    given = {
        "env": os.environ | environment,
        "stdin": subprocess.DEVNULL,
        "stderr": subprocess.STDOUT,
    }
    # Through a pipe, since Python under Wine cannot write to every kind of file.
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, **given) as process:
        while output := process.stdout.read1():
            print(output.decode(errors="replace"), end="", flush=True)
    if process.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed")


def require_tools():
    missing = [name for tool, names in DEBIAN.items() if not shutil.which(tool) for name in names]
    if missing and os.geteuid() == 0:
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-qq", "-y", *missing)
    elif missing or not shutil.which("micromamba"):
        sys.exit(f"install these first: {' '.join(missing) or 'micromamba'}")


def from_conda(name, subdirectory, *packages):
    if not (prefix := HOME / name).exists():
        where = "--prefix", prefix, "--platform", subdirectory, "--channel", "conda-forge"
        run("micromamba", "create", "--yes", "--quiet", *where, *packages)
    return prefix


def install_wheels(folder, *platforms):
    if not (folder / "numba").exists():
        only = "--only-binary=:all:", f"--python-version={PYTHON}"
        tags = (f"--platform={platform}" for platform in platforms)
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"
        run(*pip, "--target", folder, *only, *tags, *PACKAGES)
    (folder / "thalweg.pth").write_text(os.path.relpath(ROOT / "src", folder))


def check(*python, **environment):
    """From an empty cache, so that the job begins before the compiler has ended."""
    shutil.rmtree(HOME / "cache", ignore_errors=True)
    cache = {"THALWEG_CACHE_DIR": "build/platforms/cache"}
    run(*python, "-W", "error", "examples/smoothing.py", **cache, **environment)
    run(*python, *PYTEST, "-n", "2", "@tests/core.txt", **environment)


def windows():
    prefix = from_conda("windows", "win-64", f"python={PYTHON}")
    install_wheels(prefix / "Lib/site-packages", "win_amd64")
    (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # Wine 8 lacks what it asks of Windows
    # Rust's wheels take random bytes from a library that Wine 8 lacks. Another has the function.
    exports = HOME / "bcryptprimitives.def"
    exports.write_text(
        "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n"
    )
    run("x86_64-w64-mingw32-ld", "--shared", "-e0", exports, "-o", prefix / "bcryptprimitives.dll")
    wine = {
        "WINEPREFIX": str(HOME / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml=",
    }
    run("wine", "winecfg", "-v", "win10", **wine)
    check("wine", prefix / "python.exe", **wine)


def arm_python():
    """A script that stands in for the interpreter, so that the processes it starts are emulated."""
    packages = f"python={PYTHON}", "sysroot_linux-aarch64=2.28", "libstdcxx"
    prefix = from_conda("arm", "linux-aarch64", *packages)
    site = prefix / f"lib/python{PYTHON}/site-packages"
    install_wheels(site, "manylinux_2_28_aarch64", "manylinux2014_aarch64")
    emulator = "qemu-aarch64-static", "-cpu", "neoverse-n1", "-E", f"LD_LIBRARY_PATH={prefix}/lib"
    root, script = prefix / "aarch64-conda-linux-gnu/sysroot", prefix / "bin/python-emulated"
    command = *emulator, "-L", root, "-0", script, prefix / f"bin/python{PYTHON}"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script


def arm():
    check(arm_python())


def mach_o():
    files = (f"tests/test_{name}.py" for name in ("rules", "optimizer", "sparse", "quasi_newton"))
    run(arm_python(), *PYTEST, "-p", "mach_o", *files, PYTHONPATH="tests")


def workflow():
    run(from_conda("actionlint", "linux-64", "actionlint") / "bin/actionlint")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (workflow, windows, arm, mach_o)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"no platform is called {min(unknown)}; choose from {', '.join(parts)}")
    require_tools()
    for name in sys.argv[1:] or parts:
        print(f"\n== {name}", flush=True)
        parts[name]()
