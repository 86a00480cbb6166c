"""Installs outside the checkout, as a user would."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.harness import REPOSITORY, SCRIPT_START, run_python

pytestmark = pytest.mark.slow

ONE_LINER = """
import monitor
mon = TrainerMon(preset="full", strict=True).monitor(model, optimizer)
step()
mon.close()
assert monitor.__file__.startswith(sys.prefix), monitor.__file__
assert monitor.loop.shortcuts.IS_BUILT == (mon.kernel != "torch")
print(mon.kernel, len(monitor.open_run(mon.output_dir).stats("grad")))
"""


@pytest.fixture
def source(tmp_path):
    """The working tree, committed to a repository of its own."""
    copy = tmp_path / "source"
    ignored = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "runs", "monitor_output"
    )
    shutil.copytree(REPOSITORY, copy, ignore=ignored)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], check=True)
    return copy


def install(tmp_path, requirement, **environment):
    """Into a new environment that borrows this one's dependencies, but not its editable install."""
    prefix = tmp_path / "environment"
    venv.create(prefix)
    python = str(prefix / "bin/python")
    (site_packages,) = prefix.glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", str(requirement)]
    run_python(pip, env=os.environ | environment)
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python, str(prefix / "bin/trainermon")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_one_liner_and_the_demo_run_on_the_c_kernel(tmp_path, source, origin):
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        run_python([sys.executable, "-m", "build", "--outdir", "dist", str(source)])  # by way of the sdist
        (requirement,) = tmp_path.glob("dist/*-cp310-abi3-*.whl")
    python, trainermon = install(tmp_path, requirement)
    shutil.rmtree(source)
    result = run_python([python, "-c", SCRIPT_START + ONE_LINER])
    assert (result.stdout[:2], result.stdout.split()[1], result.stderr) == ("c-", "41", "")
    demo = json.loads(run_python([trainermon, "demo", "--steps=3", "--no-serve", "--json"]).stdout)
    assert demo["kernel"][:2] == "c-"
    run_python([trainermon, "report", demo["output_dir"], "-o", "report.html"])
    assert "board/vendor/uplot.js" in (tmp_path / "report.html").read_text()


def test_without_a_compiler_the_install_works_and_says_so(tmp_path, source):
    python, _ = install(tmp_path, source, CC="no-such-compiler")
    result = run_python([python, "-c", SCRIPT_START + ONE_LINER])
    assert result.stdout == "torch 41\n"
    assert "the C kernel is not built" in result.stderr
