"""A published, trained MoE in each of three formats. Its activations have a real model's outliers.

The model is IBM's granite-3.1-1b-a400m-instruct (Apache-2.0). SM12X_TEST_MODEL may name a folder
that has it, for a machine that cannot reach the Hub.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from sm12x_plugin.autotune.synthetic import microscaled, quantization_config
from sm12x_plugin.core.formats import FP8_BLOCK, MXFP4, NVFP4
from sm12x_plugin.ops.reference import code_values, dequantize_weights, recut
from sm12x_plugin.runtime.dtypes import FP4_MAX, FP8, FP8_MAX
from tests.gpu.judge import Judge
from tests.layers import DEVICE
from tests.support.checkpoints import fp8_blocks

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Over that of the engine's own kernel for the same checkpoint.
MOST_ERROR = 1.1
_IN_16_BITS = ["lm_head", "re:.*self_attn.*", r"re:.*\.gate$"]
_EXPERTS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def _to_e2m1(groups, steps):
    """The packed codes of the nearest values."""
    sizes = groups.new_tensor(code_values("e2m1")[:8])
    nearest = ((groups / steps.clamp(min=1e-30)).abs()[..., None] - sizes).abs().argmin(-1)
    return recut((nearest + 8 * (groups < 0)).flatten(1), 4, 8)


def _in_block_fp8(weight, _):
    values, scale = fp8_blocks(weight, (128, 128))
    stored = {"weight": values, "weight_scale_inv": scale}
    return stored, dequantize_weights(FP8_BLOCK, values, scale)


def _in_mxfp4(weight, _):
    groups = weight.unflatten(1, (-1, MXFP4.group))
    exponents = (groups.abs().amax(2) / FP4_MAX).log2().ceil().clamp(min=-100)
    values, scale = _to_e2m1(groups, exponents.exp2()[..., None]), (exponents + 127).byte()
    stored = {"weight_packed": values, "weight_scale": scale}
    return stored, dequantize_weights(MXFP4, values, scale)


def _in_nvfp4(weight, largest):
    groups, whole = weight.unflatten(1, (-1, NVFP4.group)), largest / (FP4_MAX * FP8_MAX)
    scale = (groups.abs().amax(2) / FP4_MAX / whole).clamp(max=FP8_MAX).to(FP8)
    values = _to_e2m1(groups, scale.float()[..., None] * whole)
    stored = {"weight": values, "weight_scale": scale, "weight_scale_2": whole}
    stored["input_scale"] = torch.ones(())
    return stored, dequantize_weights(NVFP4, values, scale) * whole


# A quantizer, the layers that it is for, and what the config says of them.
FORMATS = {
    "block-fp8": (_in_block_fp8, "_linear|_proj", quantization_config(FP8_BLOCK)),
    "weight-only-mxfp4": (
        _in_mxfp4,
        "_linear",
        microscaled(MXFP4, weight_only=True) | {"ignore": _IN_16_BITS},
    ),
    "nvfp4": (
        _in_nvfp4,
        "_linear",
        quantization_config(NVFP4) | {"ignore": ["lm_head", "*self_attn*", "*.gate"]},
    ),
}


def _quantized(name, weight, quantize):
    """Returns the tensors to store, and the values that they stand for."""
    module, kind, _ = name.rsplit(".", 2)
    if kind not in _EXPERTS:
        tensors, exact = quantize(weight, weight.abs().max())
        return {f"{module}.{kind}.{key}": value for key, value in tensors.items()}, exact
    # Granite stacks its experts. The engines load quantized ones matrix by matrix.
    stored, exact, parts = {}, [], _EXPERTS[kind]
    for index, expert in enumerate(weight):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            tensors, values = quantize(matrix, expert.abs().max())
            stored |= {f"{module}.experts.{index}.{part}.{key}": t for key, t in tensors.items()}
            exact.append(values)
    return stored, torch.cat(exact).view_as(weight)


def published():
    """Returns the model's folder, its config and its weights."""
    source = Path(os.environ.get("SM12X_TEST_MODEL") or snapshot_download(NAME))
    config = json.loads((source / "config.json").read_text())
    return source, config, load_file(source / "model.safetensors", str(DEVICE))


def quantize_all(weights, format):
    """Returns the tensors to store. `weights` become the values that those stand for."""
    (quantize, layers, _), stored = FORMATS[format], {}
    with DEVICE:
        for name, weight in weights.items():
            tensors = {name: weight}
            if re.search(layers, name):
                tensors, weights[name] = _quantized(name, weight.float(), quantize)
            stored |= {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    return stored


def save(folder, source, config, stored, format):
    folder.mkdir(parents=True)
    save_file(stored, folder / "model.safetensors")
    config = config | {"quantization_config": FORMATS[format][2]}
    (folder / "config.json").write_text(json.dumps(config))
    for file in source.glob("*token*"):
        shutil.copy(file, folder)


def in_float32(kind, config, weights):
    """Returns a model of this class of transformers', with these very weights."""
    config = kind.config_class(**config | dict(use_cache=False))
    model, found = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model.to(DEVICE)


def judge_of(kind, config, weights, source):
    judge = Judge.of_transformers(texts_for(source), in_float32(kind, config, weights))
    judge.sampled, judge.is_paired = 768, True  # A few tokens have most of its error.
    return judge


def write(folder, format):
    """Writes the checkpoint, and returns its judge."""
    source, config, weights = published()
    save(folder, source, config, quantize_all(weights, format), format)
    return judge_of(transformers.GraniteMoeForCausalLM, config, weights, source)


def texts_for(folder, count=16, length=1024):
    """Prose and code that every Python has: its own help, and its argparse."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sources = "\n".join(topics.values()), Path(argparse.__file__).read_text()
    starts = range(0, count // 2 * length, length)
    return [ids[at : at + length] for ids in map(tokenizer.encode, sources) for at in starts]


def assert_it_answers(server, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chat = [dict(role="user", content="What is the capital of France?")]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    answer = tokenizer.decode(server.likeliest(tokenizer.encode(prompt), 12))
    print(repr(answer))
    assert "Paris" in answer


def assert_it_is_as_close_as_stock_and_answers(engine, format, root, *flags, **variables):
    """`engine` is a class of server. Returns the log of the one with the plugin."""
    judge = write(model := root / "model", format)
    servers = {
        name: engine(model, root / f"{name}.log", *flags, *own, **variables)
        for name, own in (("stock", ()), ("ours", ("--plugin", "sm12x")))
    }
    with contextlib.closing(servers["stock"]), contextlib.closing(servers["ours"]):
        ratios = judge.ratios_to_stock(servers)("ours")
        assert_it_answers(servers["ours"], model)
    assert max(ratios) <= MOST_ERROR
    return servers["ours"].log.read_text()
