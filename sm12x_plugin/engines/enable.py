"""The features that both engines get in the same way: the flag, and the steps of the warm-up."""

import argparse
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from sm12x_plugin.core import settings, source, toolkit
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.engines.hooks import Feature, Hook

RANDOM_WEIGHTS = "the weights are random, as this start only prepares the caches"


class _Enable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        # The engines drop arguments that they do not know, but their processes inherit this.
        os.environ[settings.PLUGIN] = "1"
        toolkit.use_wheels()  # Now, as the engines keep their first answer.
        setattr(namespace, self.dest, values)


def flag_feature(engine: Engine, target: str) -> Feature:
    """Return the feature that adds `--plugin`, after `target` has added the engine's own flags."""

    def add_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(parser, *args, **kwargs)
        summary = "Enable sm12x-plugin: FP8 kernels for sm_120 and sm_121, and capability gates."
        try:
            parser.add_argument("--plugin", action=_Enable, choices=[NAME], help=summary)
        except argparse.ArgumentError:
            taken = f"--plugin is already taken; enable with {settings.PLUGIN}=1"
            engine.log(logging.WARNING, taken)
        return result

    name = f"--plugin, for which {settings.PLUGIN}=1 can stand in"
    return Feature(engine, name, (Hook(target, ("parser",), add_flag, "adds --plugin"),))


def results_feature(
    engine: Engine, target: str, then: Callable[[Any], None], needs: tuple[str, ...] = ()
) -> Feature:
    """Return the feature that reports what the plugin serves, once `target` has warmed a worker up.

    `then` gets the engine's worker, and sees to the metrics and to SM12X_REQUIRE.
    """

    def show_afterwards(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        value = original(self, *args, **kwargs)
        engine.server.end_the_start()
        then(self)
        return value

    hook = Hook(target, ("self",), show_afterwards, "reports each layer's kernel by batch size")
    return Feature(engine, "the report of what it serves", (hook,), needs)


def refuse_if_required(why_off: str | None) -> None:
    """Raise RuntimeError if SM12X_REQUIRE is set, and the workers could not act on it."""
    if why_off and settings.is_on(settings.PLUGIN) and settings.is_on(settings.REQUIRE):
        raise RuntimeError(f"sm12x: {settings.REQUIRE} is set, and cannot be met, as {why_off}")


def autotuning_feature(engine: Engine, target: str) -> Feature:
    """Return the feature that runs postponed races, once `target` has had FlashInfer tune."""

    def race_afterwards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        import torch

        value = original(*args, **kwargs)
        engine.server.has_autotuned = True
        with torch.inference_mode():
            engine.server.run_postponed()
        return value

    hook = Hook(target, (), race_afterwards, "FlashInfer's kernels race once they are tuned")
    return Feature(engine, "the race after FlashInfer's autotuning", (hook,))


def merged_nvfp4_feature(engine: Engine, products: Mapping[str, str], newer: str = "") -> Feature:
    """Return the feature that keeps the global scales of a merged NVFP4 layer's parts.

    `products` has each class that loads NVFP4 dense layers, and its forward function's name. Older
    releases lack the class `newer`.
    """
    hooks = tuple(
        Hook(
            f"{method}.process_weights_after_loading",
            ("self", "layer"),
            f"{__package__}.nvfp4:process_merged",
            "all parts of a merged NVFP4 layer get one global scale",
            functools.partial(source.has, method) if method == newer else lambda: True,
            first=(product,),
        )
        for method, product in products.items()
    )
    return Feature(engine, "each part's global scale in merged NVFP4 layers", hooks)


def mhc_hook(
    engine: Engine,
    target: str,
    still_needed: Callable[[], bool] = lambda: True,
    adapter: str = "post_pre",
) -> Hook:
    """Return the hook on one of an engine's `mhc_fused_post_pre` functions."""
    parameters = (
        "x", "residual", "post_layer_mix", "comb_res_mix", "fn", "hc_scale", "hc_base", "rms_eps",
        "hc_pre_eps", "hc_sinkhorn_eps", "hc_post_mult_value", "sinkhorn_repeat",
    )  # fmt: skip
    reason = "hyper-connections go to the faster kernels at each batch size"
    around = engine.ours(f"ops.mhc:{adapter}")
    return Hook(target, parameters, around, reason, still_needed, ("norm_weight", "norm_eps"))


def weights_feature(engine: Engine, target: str, parameters: tuple[str, ...]) -> Feature:
    """Return the feature for `sm12x prepare`. `target` gives a `model` its dummy weights."""

    def fill(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if settings.is_on(settings.PREPARING):
            from sm12x_plugin.engines.random_weights import randomize

            randomize((dict(zip(parameters, args, strict=False)) | kwargs)["model"])
            engine.log(logging.INFO, RANDOM_WEIGHTS)

    hook = Hook(target, parameters, fill, "sm12x prepare races on weights of a real model's spread")
    return Feature(engine, "the weights of sm12x prepare", (hook,))
