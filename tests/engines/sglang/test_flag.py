"""`--plugin sm12x`, from both of SGLang's commands to a spawned child."""

import json
import subprocess
import sys

import pytest

from tests.formats import write_format
from tests.support.tiers import tiered


@pytest.mark.parametrize("command", tiered(["serve", "launch_server"], [], ["serve"]))
def test_the_flag_reaches_a_spawned_child(command, child_environment, tmp_path):
    arguments = ["--model-path", write_format(tmp_path, "block"), "--plugin", "sm12x"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.engines.sglang.probe_server", command, *arguments],
        env=child_environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    reports = [line for line in result.stdout.splitlines() if line.startswith('{"child"')]
    assert list(map(json.loads, reports)) == [{"child": "ran the plugin's kernels"}], result.stderr
    assert "is enabled" in result.stderr and "feature is off" not in result.stderr
