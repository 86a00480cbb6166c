"""What can be known of the Triton kernel without a GPU."""

import json
import os
import sys

import pytest

from tests.harness import REPOSITORY, run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")]


def test_the_kernel_is_true_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_triton_kernel.py"]
    summary = run_python(command, cwd=REPOSITORY, env=os.environ | {"TRITON_INTERPRET": "1"}).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_for_ampere_and_hopper_with_16_byte_loads(capability, tmp_path):
    code = f"""
        import json, triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from monitor.kernels.cuda import programs
        built = {{}}
        for program in (programs.measure_tensor, programs.measure_list, programs.copy_samples):
            source = ASTSource(program, dict.fromkeys(program.arg_names, "i64"))
            kernel = triton.compile(source, GPUTarget("cuda", {capability}, 32), programs.OPTIONS)
            built[program.__name__] = len(kernel.asm["cubin"]), kernel.asm["ptx"]
        print(json.dumps(built))
    """
    result = run_python(code, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)})
    assert "Warning" not in result.stderr
    for name, (size, ptx) in json.loads(result.stdout).items():
        assert size > 0 and f".target sm_{capability}" in ptx
        assert (".v4.b32" in ptx) == name.startswith("measure")
