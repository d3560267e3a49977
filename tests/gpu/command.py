"""Runs the `sm12x` command in a process of its own, and returns what it printed."""

import subprocess
import sys


def sm12x(*arguments):
    command = [sys.executable, "-m", "sm12x_plugin", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
