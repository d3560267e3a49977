"""Judges for the small DeepSeek-V4 and V4.1."""

import random

import torch
import transformers
from safetensors.torch import load_file

from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.ops.reference import dequantize, dequantize_weights
from tests.gpu.judge import Judge
from tests.layers import DEVICE
from tests.support.checkpoints import VOCABULARY

# Without a race, most of their layers would stay on the engine's kernels.
ALL_OURS = dict(SM12X_PREFER="moe,linear,mhc,moe_block,attention")


def texts(lengths=(512,) * 32):
    rng = random.Random(0)
    return [rng.choices(range(2, VOCABULARY), k=length) for length in lengths]


def in_float32(folder):
    """V4's very weights, in transformers."""
    tensors = load_file(folder / "model.safetensors", str(DEVICE))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    for name in [name for name in tensors if name.endswith(".scale")]:
        scale, key = tensors.pop(name), name.removesuffix("scale") + "weight"
        if ".experts." in name:
            tensors[key] = dequantize_weights(MXFP4, tensors[key].view(torch.uint8), scale)
        else:
            tensors[key] = dequantize(tensors[key], scale.float(), (128, 128))
    config = transformers.DeepseekV4Config.from_pretrained(folder, use_cache=False)
    del config.quantization_config
    model, found = transformers.DeepseekV4ForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return Judge.of_transformers(texts(), model.to(DEVICE))
