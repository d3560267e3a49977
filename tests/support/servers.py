"""A server of no real engine's, for tests of what lies between an adapter and an op."""

import logging
from types import SimpleNamespace

from sm12x_plugin.autotune.server import Server, Serving
from sm12x_plugin.policy.options import Options


class PlainServer(Server):
    def __init__(self, serving=None, capability=(12, 0), group=None, engine=None):
        self.lines = []
        log = SimpleNamespace(title="Torch", log=lambda *entry: self.lines.append(entry))
        super().__init__(engine or log)
        self.log = log.log
        self._serving, self._capability, self._group = serving or Serving(), capability, group

    def capability(self, index=None):
        return self._capability

    def options(self):
        return Options.from_environment()

    def serving(self):
        return self._serving

    def process_group(self):
        return self._group

    def warnings(self):
        return [line for level, line in self.lines if level >= logging.WARNING]


def outcomes(lines):
    """The plugin's lines, without those that only say which step has begun."""
    steps = "sm12x: compiling and checking", "sm12x: timing "
    return [line for line in lines if not line.startswith(steps)]
