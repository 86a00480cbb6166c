"""Whatever a user's file holds, the command gives an answer or a cause, within a cap on time and memory."""

import pytest

from tests.harness import REPOSITORY, run_python

pytestmark = pytest.mark.slow


def test_mutated_launch_scripts_and_configs(tmp_path):
    run_python(f"from tests.fuzzing import fuzz; fuzz({str(tmp_path)!r}, range(1000))", cwd=REPOSITORY)


def test_input_past_each_limit(tmp_path):
    run_python(f"from tests.fuzzing import exceed_limits; exceed_limits({str(tmp_path)!r})", cwd=REPOSITORY)
