"""A pytest plugin for Linux on aarch64: compile, link and run the objects of Apple silicon."""

import ctypes
import sys

import llvmlite.binding as llvm

from thalweg.kernels.memory import function_address
from thalweg.kernels.native import jit

MAGIC = bytes.fromhex("cffaedfe")
linked = []

sys.frozen = True  # so that the routines are compiled in this process, for this target
host = jit.host()._replace(triple="arm64-apple-darwin", processor="apple-m1", features="")
jit.host, link = lambda: host, jit.link
# Mach-O's names start with an underscore, which only a Mac's own linker takes off.
for library, names in (("libm.so.6", jit.MATH_FUNCTIONS), ("libc.so.6", ["bzero", "memcpy"])):
    for name in names:
        llvm.add_symbol(f"_{name}", function_address(getattr(ctypes.CDLL(library), name)))


def checked_link(code, *rest):
    assert code.startswith(MAGIC)
    linked.append(code)
    return link(code, *rest)


jit.link = checked_link


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(linked)} Mach-O objects were linked")
