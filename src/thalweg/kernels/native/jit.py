"""Compile LLVM text to object code for this processor, and link that into the process.

The linker is set up as Numba's is: MCJIT, with the large code model. Code and constants may then
lie any distance apart, and the same route serves ELF, Mach-O and Windows.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from thalweg.kernels.memory import function_address
from thalweg.kernels.native import cache
from thalweg.kernels.native.layout import OBJECT_HEADER
from thalweg.loading import LOADING
from thalweg.program.trace import Program

_PACKAGE = Path(__file__).parents[2]
_SOURCES: tuple[str, ...] = (
    "ops.py",
    "box.py",
    "program/*.py",
    "kernels/**/*.py",
    "quasi_newton/**/*.py",
)
_SOURCES += "probes/falls.py", "fitting/*frame.py", "fitting/routines/*.py"
MATH_FUNCTIONS = [
    name + precision
    for name in ("cos", "exp", "exp2", "floor", "fmod", "log", "pow", "sqrt")
    for precision in ("", "f")
]
"""What a loop may call in the C library."""

_kernels: dict[tuple[Program, bool], dict[str, int]] = {}


class Host(NamedTuple):
    triple: str
    processor: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bits(self) -> int:
        """AMD's Zen 5 divides 512 bits as fast as 256. Earlier designs, and Intel's, do not."""
        is_late_zen = self.processor.startswith("znver") and self.processor >= "znver5"
        return 512 if is_late_zen and "+avx512f" in self.features else 256


@functools.cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems LLVM knows them from the processor's name alone
        features = ""
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def require_compiler() -> None:
    """Raise if Numba is missing, or this process may not make and run machine code."""
    _environment()
    llvm.check_jit_execution()
    _engine()


def can_run(program: Program) -> bool:
    """Without F16C, x86 converts float16 by helpers whose absence would abort the linker."""
    has_halves = any(column.dtype == "float16" for column in program.columns)
    return not (has_halves and host().is_x86 and "+f16c" not in host().features)


def kernel(program: Program, flush: bool = False) -> dict[str, int]:
    """The addresses of a program's `prepare` and `loop`. That takes tens of milliseconds, once.

    With `flush`, subnormal results are rounded to zero on x86, which they would slow down.
    """
    with LOADING:
        if (program, flush) not in _kernels:
            name, exports = key(repr((program, flush, host().vector_bits))), ("prepare", "loop")
            code = cached = cache.read(cache.folder(), name)
            if code is None:
                from thalweg.kernels.native.lower import lower

                code = compile_text(
                    lower(program, flush and host().is_x86, host().vector_bits), name, exports
                )
            _kernels[program, flush] = link(code, name, exports)
            if cached is None:  # only now, so that no later process gets code that does not link
                with contextlib.suppress(OSError):
                    cache.write(cache.folder(), name, code)
        return _kernels[program, flush]


def key(identity: str) -> str:
    """A hash of all that goes into the code that `identity` stands for."""
    return hashlib.sha256(_environment() + identity.encode()).hexdigest()[:32]


def compile_text(text: str, name: str, exports: Sequence[str]) -> bytes:
    """Object code whose symbols end in `name`, so that they clash with no other's."""
    machine, module = _machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name in exports:
            symbol.name = f"{symbol.name}_{name}"
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling, options.slp_vectorization = False, True
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def link(code: bytes, name: str, exports: Sequence[str]) -> dict[str, int]:
    """The addresses of `exports`, in what `compile_text` gave for this `name`."""
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {export: engine.get_function_address(f"{export}_{name}") for export in exports}
    if not all(addresses.values()):
        raise RuntimeError(f"the linker found only {addresses}")
    return addresses


def kept_for_ever(value: Any) -> Any:
    """For an object that must outlast the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _environment() -> bytes:
    # Importing Numba for its version would take a third of a second.
    versions = importlib.metadata.version("numba"), llvmlite.__version__
    digest = hashlib.sha256(repr((versions, host(), OBJECT_HEADER)).encode())
    for file in sorted(file for pattern in _SOURCES for file in _PACKAGE.glob(pattern)):
        digest.update(file.read_bytes())
    return digest.digest()


def _machine() -> Any:
    triple, processor, features = host()
    relocation = "static" if host().is_x86 else "pic" if triple.startswith("powerpc") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        processor, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


@functools.cache
def _engine() -> Any:
    if sys.platform == "win32":  # which may have older C libraries loaded beside Python's
        for name in MATH_FUNCTIONS:
            llvm.add_symbol(name, function_address(getattr(ctypes.cdll.ucrtbase, name)))
    machine, module = _machine(), llvm.parse_assembly("")
    module.triple = machine.triple
    # Worker threads may still be in its code while the interpreter shuts down.
    return kept_for_ever(llvm.create_mcjit_compiler(module, machine, use_lmm=True))
