"""What can be known of the Triton kernel without a GPU."""

import json
import os
import re
import sys

import pytest

from tests.harness import QUICK_STARTUP, REPOSITORY, run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")]


def with_triton(**variables):
    return os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"].removesuffix(QUICK_STARTUP)} | variables


def test_the_kernel_is_true_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_triton_kernel.py"]
    summary = run_python(command, cwd=REPOSITORY, env=with_triton(TRITON_INTERPRET="1")).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_for_ampere_and_hopper_with_16_byte_loads(capability, tmp_path):
    code = f"""
        import ctypes, json, struct, triton
        from types import SimpleNamespace
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from monitor.kernels import streams
        from monitor.kernels.cuda import direct, programs
        streams.driver, built = lambda: SimpleNamespace(cuLaunchKernel=ctypes.c_void_p(11)), {{}}
        for program in (programs.measure_tensor, programs.measure_list, programs.copy_samples):
            source = ASTSource(program, dict.fromkeys(program.arg_names, "i64"))
            kernel = triton.compile(source, GPUTarget("cuda", {capability}, 32), programs.OPTIONS)
            loaded = SimpleNamespace(metadata=kernel.metadata, function=22)
            numbers = struct.unpack("8q", direct.direct_launch(loaded, (1, 2, 3)).numbers)
            built[program.__name__] = len(kernel.asm["cubin"]), kernel.asm["ptx"], numbers
        print(json.dumps(built))
    """
    result = run_python(code, env=with_triton(TRITON_CACHE_DIR=str(tmp_path)))
    assert "Warning" not in result.stderr
    for name, (size, ptx, numbers) in json.loads(result.stdout).items():
        assert numbers[:2] == [11, 22] and f".reqntid {numbers[2]}" in ptx
        # csrc/launch.c passes 25 arguments of 64 bits.
        widths = re.findall(rf"\.param \.\w(\d+) .*{name}_param_", ptx)
        assert set(widths) == {"64"} and len(widths) <= 25
        assert size > 0 and f".target sm_{capability}" in ptx
        assert ".maxnreg 128" in ptx
        # A tile takes 8 wide loads in float32, and 4 in each 16-bit type. A single tensor may also have gaps.
        assert ptx.count("ld.global.v4.b32") // 16 == {"measure_tensor": 2, "measure_list": 1, "copy_samples": 0}[name]
