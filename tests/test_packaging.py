"""The wheel asks for Numba only where Numba has wheels of its own."""

import email
import importlib.metadata
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LINUX = {"sys_platform": "linux", "platform_machine": "x86_64", "python_version": "3.15"}


def build(folder, platform, monkeypatch):
    """The name of the wheel that is built on a platform, and its requirements."""
    monkeypatch.setattr("packaging.tags.platform_tags", lambda: [platform])
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        required = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    return Path(wheel).name, list(map(Requirement, required))


def needed(requirements, **system):
    environment = LINUX | system | {"extra": ""}
    return {r.name for r in requirements if not r.marker or r.marker.evaluate(environment)}


@pytest.mark.parametrize(
    ("system", "has_wheels"),
    [
        ({}, True),
        ({"platform_machine": "aarch64"}, True),
        ({"sys_platform": "darwin", "platform_machine": "arm64"}, True),
        ({"sys_platform": "win32", "platform_machine": "AMD64"}, True),
        ({"sys_platform": "darwin"}, False),
        ({"sys_platform": "win32", "platform_machine": "ARM64"}, False),
        ({"platform_machine": "ppc64le"}, False),
        ({"python_version": "3.16"}, False),
    ],
)
def test_the_general_wheel(system, has_wheels, tmp_path, monkeypatch):
    name, requirements = build(tmp_path, "manylinux_2_28_x86_64", monkeypatch)
    assert name.endswith("-py3-none-any.whl")
    assert "numpy" in (names := needed(requirements, **system))
    assert names & {"numba", "llvmlite"} == ({"numba", "llvmlite"} if has_wheels else set())


def test_the_wheel_for_musl(tmp_path, monkeypatch):
    name, requirements = build(tmp_path, "musllinux_1_1_aarch64", monkeypatch)
    assert name.endswith("-py3-none-musllinux_1_1_aarch64.whl")
    assert needed(requirements) == {"filelock", "greenlet", "numpy", "safetensors", "scipy", "tqdm"}


@pytest.mark.native
@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_the_compiler_is_capped_at_the_release_that_is_tested(name, tmp_path, monkeypatch):
    (requirement,) = (r for r in build(tmp_path, "any", monkeypatch)[1] if r.name == name)
    major, minor, *_ = importlib.metadata.version(name).split(".")
    assert f"{major}.{minor}" in requirement.specifier
    assert f"{major}.{int(minor) + 1}" not in requirement.specifier
