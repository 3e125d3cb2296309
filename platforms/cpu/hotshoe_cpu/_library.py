"""Finds and opens the compiled kernels."""

import ctypes
from importlib import resources
from pathlib import Path

NO_KERNELS = "portable ops only, several times slower: install a C++ compiler and reinstall hotshoe for the kernels"

_FASTEST_FIRST = ("avx512-vnni", "avx512", "avx2-vnni", "avx2", "baseline", "neon-i8mm", "neon-dot", "neon")
# The `Storage`s of 16-bit arithmetic. The kinds of bfloat16 are listed fastest first.
BFLOAT16_PAIRS, AMX_PAIRS, INT16_PAIRS = range(11, 14)
BFLOAT16_STORAGES = {"amx": AMX_PAIRS, "avx512-bf16": BFLOAT16_PAIRS, "neon-bf16": BFLOAT16_PAIRS}


def library_path(isa: str) -> Path:
    # An editable install keeps compiled files apart from the source, where only `resources` looks.
    return Path(str(resources.files("hotshoe_cpu") / f"kernels_{isa}.so"))


def open_library(path: Path) -> ctypes.CDLL:
    """Declare the interface of csrc/api.cpp. ctypes releases the GIL for the length of each call."""
    library = ctypes.CDLL(str(path))
    library.hotshoe_supports.argtypes = [ctypes.c_char_p]
    library.hotshoe_has_arithmetic.argtypes = [ctypes.c_int64]
    library.hotshoe_open.argtypes = [ctypes.c_int]
    library.hotshoe_open.restype = ctypes.c_void_p
    library.hotshoe_close.argtypes = [ctypes.c_void_p]
    library.hotshoe_close.restype = None
    library.hotshoe_replace_threads.restype = None
    library.hotshoe_run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]
    library.hotshoe_run.restype = ctypes.c_char_p
    return library


def instruction_sets() -> list[str]:
    """List the builds that are installed and that this processor can run, fastest first."""
    built = [isa for isa in _FASTEST_FIRST if library_path(isa).is_file()]
    if not built:
        return []
    supports = open_library(library_path(built[-1])).hotshoe_supports
    return [isa for isa in built if supports(isa.encode())]


def bfloat16_arithmetics(isa: str) -> list[str]:
    """List the kinds of bfloat16 arithmetic that a usable build has and that this processor can run, fastest first."""
    library = open_library(library_path(isa))
    built = [name for name, storage in BFLOAT16_STORAGES.items() if library.hotshoe_has_arithmetic(storage)]
    return [name for name in built if library.hotshoe_supports(name.encode())]
