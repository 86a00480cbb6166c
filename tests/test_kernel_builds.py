"""Runs the tests of the C code again on other builds of it."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import REPOSITORY, run_python

pytestmark = pytest.mark.slow

KERNEL = "monitor.kernels._moments"
TESTS = {KERNEL: ["test_kernels.py", "test_checksum.py"], "monitor.loop._hooks": ["test_shortcuts.py"]}
RUN_ON_BUILD = """
import importlib.util, sys, pytest
name, library, *arguments = sys.argv[1:]
sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, library))
from monitor.kernels import native
from monitor.loop import shortcuts
assert library in (native.kernel.__file__, shortcuts._hooks.__file__)
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *arguments]))
"""


def compile_library(sources, flags, output):
    include = f"-I{sysconfig.get_path('include')}"
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-psabi"]
    command = ["gcc", "-shared", "-fPIC", "-O2", "-DPy_LIMITED_API=0x030A0000", include, *warnings, *flags]
    subprocess.run([*command, *sources.glob("*.c"), "-o", output, "-lm", "-ldl"], check=True)
    return str(output)


def run_tests(module, library, *arguments, **environment):
    files = [str(REPOSITORY / "tests" / name) for name in TESTS[module]]
    command = [sys.executable, "-c", RUN_ON_BUILD, module, library, *files, *arguments]
    assert " passed" in run_python(command, env=os.environ | environment).stdout


@pytest.mark.parametrize("module", TESTS)
def test_the_c_code_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path, module):
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    *package, name = module.split(".")
    library = compile_library(REPOSITORY.joinpath(*package, "csrc"), flags, tmp_path / f"{name}.so")
    # libstdc++ must be there when the sanitizer starts, or torch's first C++ exception aborts.
    runtimes = [
        run_python(["gcc", f"-print-file-name={name}"]).stdout.strip() for name in ("libasan.so", "libstdc++.so.6")
    ]
    # A stack for each of Python's allocations would take much of the time.
    options = "detect_leaks=0:malloc_context_size=0"
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options, "PYTHONMALLOC": "malloc"}
    # All instruction sets widen integers with the same code.
    left_out = "real_models or compiled_autograd or avx and (torch.int or torch.uint or torch.bool)"
    run_tests(module, library, "-s", "-k", f"not ({left_out})", **environment)


def test_the_loops_are_right_at_the_width_of_avx512_on_any_processor(tmp_path):
    sources = shutil.copytree(REPOSITORY / "monitor/kernels/csrc", tmp_path / "csrc")
    portable = sources / "isa_portable.c"
    assert "#define WIDTH 16" in portable.read_text()
    portable.write_text(portable.read_text().replace("#define WIDTH 16", "#define WIDTH 64"))
    run_tests(KERNEL, compile_library(sources, [], tmp_path / "_moments.so"), "-k", "portable and float")
