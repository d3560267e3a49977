"""Gives a model random weights whose layers keep their inputs' variance, as real ones do.

The engines' own dummy weights are nearly zero. All tokens would then go to the same experts, and
the race would time a load that no real model has.
"""

import zlib

import torch

# The spread of a weight's values before its scale, by its type. A byte holds two e2m1 values.
_SPREADS = {torch.float8_e4m3fn: 64, torch.uint8: 2.9, torch.int8: 2.9}
_EXPERTS_AT_ONCE = 16


def randomize(model: torch.nn.Module) -> None:
    """Overwrite a model's parameters, before the engine has laid them out for its kernels."""
    parameters = {name: p.data for name, p in model.named_parameters() if not p.is_meta}
    for name, values in parameters.items():
        stem = name.removesuffix("_inv").removesuffix("_scale")
        weight = parameters.get(stem, parameters.get(f"{stem}_packed"))
        if stem != name and weight is not None and weight.dtype in _SPREADS:
            fill_scale(values, weight)
        # Other integers are tables, such as those of V4's routers, which the engine has filled.
        elif values.is_floating_point() or values.dtype in _SPREADS:
            fill(name, values.zero_(), generator_for(name, values))


def generator_for(name: str, values: torch.Tensor) -> torch.Generator:
    """Return a generator that gives a parameter the same values on every rank."""
    return torch.Generator(values.device).manual_seed(zlib.crc32(name.encode()))


def fill(name: str, values: torch.Tensor, generator: torch.Generator) -> None:
    """Fill a parameter that is no weight's block scale. A bias is left as it is."""
    if values.dtype in (torch.uint8, torch.int8):
        values.copy_(values.new_empty(values.shape).random_(generator=generator))
    elif "norm" in name or "scale" in name.rpartition(".")[2]:
        values.fill_(1 if "norm" in name else 0.1)
    elif values.dim() > 1 and values.is_floating_point():
        spread = 1 if "embed" in name else _SPREADS.get(values.dtype, values.shape[-1] ** -0.5)
        for part in values.split(_EXPERTS_AT_ONCE if values.dim() > 2 else len(values)):
            normal = torch.empty_like(part, dtype=torch.bfloat16).normal_(generator=generator)
            part.copy_(normal.mul_(spread).clamp_(-448, 448))


def fill_scale(scale: torch.Tensor, weight: torch.Tensor) -> None:
    """Fill a weight's scales with the power of two that keeps the variance of its inputs."""
    columns = torch.tensor(weight.shape[-1] * (1 if weight.is_floating_point() else 2))
    exponent = -(_SPREADS[weight.dtype] * columns.sqrt()).log2().round().item()
    if scale.dtype == torch.float8_e4m3fn:
        # NVFP4's, which has a global scale of 0.1 too, and no room for a smaller exponent.
        scale.fill_(2.0 ** max(exponent + 3, -6))
    elif scale.itemsize == 1:
        scale.view(torch.uint8).fill_(127 + int(exponent))
    else:
        scale.fill_(2.0**exponent)
