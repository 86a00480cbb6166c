"""Builds the C kernel, the hooks' shortcuts and the signal handler. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

# Without a compiler the install still works, on the torch-ops kernel.
PORTABLE = {"define_macros": [("Py_LIMITED_API", "0x030A0000")], "py_limited_api": True, "optional": True}

setup(
    ext_modules=[
        Extension(
            "monitor.kernels._moments",
            sources=sorted(glob("monitor/kernels/csrc/*.c")),
            depends=sorted(glob("monitor/kernels/csrc/*.h") + glob("monitor/kernels/csrc/*.inc")),
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-fno-math-errno"],
            libraries=["m", "dl"],
            **PORTABLE,
        ),
        Extension(
            "monitor.loop._hooks",
            sources=[*sorted(glob("monitor/loop/csrc/*.c")), "monitor/kernels/csrc/objects.c"],
            depends=["monitor/kernels/csrc/moments.h", "monitor/kernels/csrc/objects.h"],
            extra_compile_args=["-O2", "-std=gnu11", "-fvisibility=hidden"],
            **PORTABLE,
        ),
        Extension("monitor._sigterm", sources=["monitor/sigterm.c"], libraries=["pthread"], **PORTABLE),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
