"""Runs the tests of the C code again on other builds of it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import REPOSITORY, run_python

pytestmark = pytest.mark.slow

KERNEL, HOOKS = "monitor.kernels._moments", "monitor.loop._hooks"
TESTS = {KERNEL: ["test_kernels.py", "test_checksum.py", "test_spans.py"], HOOKS: ["test_shortcuts.py"]}
RUN_ON_BUILDS = """
import gc, importlib.util, json, sys
gc.disable()
import pytest
libraries = json.loads(sys.argv[1])
for name, library in libraries.items():
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, library))
from monitor.kernels import native
from monitor.loop import shortcuts
assert set(libraries.values()) <= {native.kernel.__file__, shortcuts._hooks.__file__}
gc.enable()
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


def compile_library(sources, flags, output):
    include = f"-I{sysconfig.get_path('include')}"
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-psabi"]
    command = ["gcc", "-shared", "-fPIC", "-O2", "-DPy_LIMITED_API=0x030A0000", include, *warnings, *flags]
    files = {"objects.c": REPOSITORY / "monitor/kernels/csrc/objects.c"} | {
        each.name: each for each in sources.glob("*.c")
    }
    subprocess.run([*command, *files.values(), "-o", output, "-lm", "-ldl"], check=True)
    return str(output)


def run_tests(libraries, *arguments, **environment):
    files = [str(REPOSITORY / "tests" / name) for module in libraries for name in TESTS[module]]
    command = [sys.executable, "-c", RUN_ON_BUILDS, json.dumps(libraries), *files, *arguments]
    assert " passed" in run_python(command, env=os.environ | environment).stdout


def test_the_c_code_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    libraries = {}
    for module in TESTS:
        *package, name = module.split(".")
        libraries[module] = compile_library(REPOSITORY.joinpath(*package, "csrc"), flags, tmp_path / f"{name}.so")
    # libstdc++ must be there when the sanitizer starts, or torch's first C++ exception aborts.
    runtimes = [
        run_python(["gcc", f"-print-file-name={name}"]).stdout.strip() for name in ("libasan.so", "libstdc++.so.6")
    ]
    # A stack for each of Python's allocations would take much of the time.
    options = "detect_leaks=0:malloc_context_size=0"
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options, "PYTHONMALLOC": "malloc"}
    # All instruction sets widen integers with the same code.
    left_out = "real_models or avx and (torch.int or torch.uint or torch.bool)"
    run_tests(libraries, "-s", "-k", f"not ({left_out})", **environment)


def test_the_loops_are_right_at_the_width_of_avx512_on_any_processor(tmp_path):
    sources = shutil.copytree(REPOSITORY / "monitor/kernels/csrc", tmp_path / "csrc")
    portable = sources / "isa_portable.c"
    assert "#define WIDTH 16" in portable.read_text()
    portable.write_text(portable.read_text().replace("#define WIDTH 16", "#define WIDTH 64"))
    run_tests({KERNEL: compile_library(sources, [], tmp_path / "_moments.so")}, "-k", "portable and float")
