"""What the plugin does in one worker of a server, and the Prometheus metrics that show it."""

import functools
from typing import Any, NamedTuple

import msgspec

from sm12x_plugin import __version__


class Served(NamedTuple):
    """The kernel that runs one kind of layer at a range of batch sizes."""

    layer: str
    tokens: str
    kernel: str


class Status(msgspec.Struct):
    """A worker's record, which only grows."""

    rank: int = 0
    version: str = __version__
    served: list[Served] = []
    # Each kind of layer that stays with the engine, and the reason.
    declined: list[tuple[str, str]] = []
    # Each variant that failed its self-check, and each layer that differed from the engine's.
    failed_checks: list[str] = []


def publish(status: Status) -> None:
    """Set a worker's metrics in prometheus_client, which both engines' `/metrics` shows."""
    info, kernel, declined, failed = _gauges()
    info.labels(status.rank, status.version).set(1)
    for row in status.served:
        kernel.labels(status.rank, *row).set(1)
    declined.labels(status.rank).set(len(status.declined))
    failed.labels(status.rank).set(len(status.failed_checks))


@functools.cache
def _gauges() -> tuple[Any, ...]:
    from prometheus_client import Gauge

    # Where several processes publish the same worker, this shows it once.
    gauge = functools.partial(Gauge, namespace="sm12x", multiprocess_mode="max")
    return (
        gauge("info", "The plugin is enabled in this worker.", ["rank", "version"]),
        gauge("kernel", "This kernel runs a kind of layer.", ["rank", *Served._fields]),
        gauge("declined_layers", "Kinds of layer that stay with the engine.", ["rank"]),
        gauge("failed_checks", "Checks that a kernel of the plugin's has failed.", ["rank"]),
    )
