"""Runs the kernel's property tests again on other builds of it."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import REPOSITORY, run_python

pytestmark = pytest.mark.slow

RUN_ON_BUILD = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("monitor.kernels._moments", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from monitor.kernels import native
assert native.kernel.__file__ == sys.argv[1]
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def compile_kernel(sources, flags, output):
    include = f"-I{sysconfig.get_path('include')}"
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-psabi"]
    command = ["gcc", "-shared", "-fPIC", "-O2", "-DPy_LIMITED_API=0x030A0000", include, *warnings, *flags]
    subprocess.run([*command, *sources.glob("*.c"), "-o", output, "-lm", "-ldl"], check=True)
    return str(output)


def run_kernel_tests(library, *arguments, **environment):
    files = [str(REPOSITORY / "tests" / name) for name in ("test_kernels.py", "test_checksum.py")]
    command = [sys.executable, "-c", RUN_ON_BUILD, library, *files, *arguments]
    assert " passed" in run_python(command, env=os.environ | environment).stdout


def test_the_kernel_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = compile_kernel(REPOSITORY / "monitor/kernels/csrc", flags, tmp_path / "_moments.so")
    # libstdc++ must be there when the sanitizer starts, or torch's first C++ exception aborts.
    runtimes = [
        run_python(["gcc", f"-print-file-name={name}"]).stdout.strip() for name in ("libasan.so", "libstdc++.so.6")
    ]
    run_kernel_tests(library, "-s", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0", PYTHONMALLOC="malloc")


def test_the_loops_are_right_at_the_width_of_avx512_on_any_processor(tmp_path):
    sources = shutil.copytree(REPOSITORY / "monitor/kernels/csrc", tmp_path / "csrc")
    portable = sources / "isa_portable.c"
    assert "#define WIDTH 16" in portable.read_text()
    portable.write_text(portable.read_text().replace("#define WIDTH 16", "#define WIDTH 64"))
    run_kernel_tests(compile_kernel(sources, [], tmp_path / "_moments.so"), "-k", "portable and float")
