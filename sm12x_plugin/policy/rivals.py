"""The engine's kernel that ours displaces, and whether `sm12x tune` found it the faster."""

import functools
from importlib import metadata
from typing import NamedTuple

from sm12x_plugin.checkpoint.model import Experts
from sm12x_plugin.checkpoint.quantization import Format, Scheme
from sm12x_plugin.core.tuning import Tuning
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.deployment import Deployment
from sm12x_plugin.policy.layers import moe_layers


class Rival(NamedTuple):
    package: str
    backend: str

    @property
    def is_native(self) -> bool:
        return self.backend != "triton"

    def key(self, layer: str) -> str:
        """In a tuning file. A measurement says nothing of another release of the engine."""
        return f"{self.package} {_version(self.package)} {self.backend}: {layer}"

    def problem(
        self, layer: str, tuning: Tuning, options: ops.Options, scheme: Scheme | None = None
    ) -> str | None:
        """Why the plugin leaves the layer. Checkpoints with either kind of scales share a name."""
        peer = tuning.faster_peers.get(self.key(layer))
        if peer is None or (scheme and requantizes(peer.kernel, scheme)):
            return None
        reason = f"sm12x tune measured {peer.kernel} {peer.speedup:.2f}x as fast for {layer}"
        return ops.unless_named(reason, options)

    def forecast(self, deployment: Deployment, experts: Experts, fuses_shared: bool) -> str | None:
        """Why the plugin leaves a model's experts, in whichever shape the engine gives them."""
        if not deployment.tuning.faster_peers:
            return None
        problems = [
            self.problem(layer.name, deployment.tuning, deployment.options, layer.scheme)
            for layer in moe_layers(deployment, experts, fuses_shared)
        ]
        return problems[0] if all(problems) else None


def requantizes(kernel: str, scheme: Scheme) -> bool:
    """DeepGEMM rounds float32 scales to powers of two. No speed is worth the accuracy."""
    return "DeepGemm" in kernel and scheme.format is Format.FP8_BLOCK and not scheme.ue8m0


@functools.cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
