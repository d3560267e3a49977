"""A small DeepSeek-V3 that has learnt some Python.

With random weights, rounding moves a log-probability as much as a fault does. Here it does not.
"""

import json
import random
import shutil
import sysconfig
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from sm12x_plugin.autotune.synthetic import quantization_config
from sm12x_plugin.core.formats import NVFP4
from sm12x_plugin.ops.reference import dequantize, dequantize_weights
from tests.gpu.judge import Judge
from tests.layers import DEVICE
from tests.support.checkpoints import VOCABULARY, fp8_blocks, nvfp4, write_config

# For NVFP4, beside Marlin, which has them too.
WITH_16_BIT_ACTIVATIONS = dict(SM12X_PREFER="moe,linear", SM12X_DISABLE="block-scaled-mma")
_BLOCK, _INNER = (128, 128), 512
_CONTEXT = 512


def _corpus():
    """Bytes of the standard library: most to train on, and the rest to score."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(0).shuffle(files)
    text = b"".join(file.read_bytes() for file in files)
    return text[len(text) // 20 :], text[: len(text) // 20]


def _excerpts(text, count, length, rng):
    return [list(text[at : at + length]) for at in rng.sample(range(len(text) - length), count)]


def _new_model(folder):
    config = transformers.DeepseekV3Config.from_pretrained(folder, use_cache=False)
    del config.quantization_config
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        )


def _by_checkpoint_name(model):
    """Views of the weights. Transformers stacks the experts, and joins gate to up."""
    for name, weight in model.state_dict().items():
        prefix, is_stacked, matrix = name.partition(".experts.")
        if not is_stacked:
            yield name, weight
            continue
        parts = ["gate", "up"] if matrix == "gate_up_proj" else ["down"]
        for expert, joined in enumerate(weight):
            for part, view in zip(parts, joined.chunk(len(parts)), strict=True):
                yield f"{prefix}.experts.{expert}.{part}_proj.weight", view


def train(folder, steps=500, batch=24):
    """Writes a block-FP8 checkpoint, and returns the last loss."""
    write_config(folder, "block", num_hidden_layers=4, moe_intermediate_size=_INNER)
    torch.manual_seed(0)
    model, text, rng = _new_model(folder), _corpus()[0], random.Random(1)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-4, steps, pct_start=0.1)
    for _ in range(steps):
        tokens = torch.tensor(_excerpts(text, batch, _CONTEXT, rng), device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        optimizer.step()
        schedule.step()

    tensors = {}
    for name, weight in _by_checkpoint_name(model):
        if "_proj" in name:
            tensors[name], tensors[f"{name}_scale_inv"] = fp8_blocks(weight.cpu(), _BLOCK)
        else:
            tensors[name] = weight.cpu() if name.endswith("bias") else weight.cpu().bfloat16()
    _write_tokenizer(folder)
    save_file(tensors, folder / "model.safetensors")
    return loss.item()


def _write_tokenizer(folder):
    """A token for each character, which for ASCII is the byte that the model has learnt."""
    tokenizer = Tokenizer(models.BPE({chr(n): n for n in range(VOCABULARY)}, [], unk_token="\0"))
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="\1"
    ).save_pretrained(folder)


def in_nvfp4(folder, copy):
    """As ModelOpt leaves DeepSeek-V3.2: the attention in 16 bits, but for its output."""
    shutil.copytree(folder, copy)
    tensors = load_file(folder / "model.safetensors")
    layers = [name.removesuffix(".weight_scale_inv") for name in tensors if "scale_inv" in name]
    weights = {layer: _weight(tensors, f"{layer}.weight") for layer in layers}
    ignored = [layer for layer in layers if ".self_attn." in layer and "o_proj" not in layer]
    for layer, weight in weights.items():
        del tensors[f"{layer}.weight_scale_inv"]
        merged = {layer.replace(*pair) for pair in (("gate_", "up_"), ("up_", "gate_"))}
        largest = max(weights[each].abs().max() for each in {layer, *merged})
        parts = {"weight": weight.bfloat16()} if layer in ignored else nvfp4(weight, largest)
        tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
    save_file(tensors, copy / "model.safetensors")
    config = json.loads((copy / "config.json").read_text())
    config["quantization_config"] = quantization_config(NVFP4) | {"ignore": ["lm_head", *ignored]}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def _weight(tensors, name):
    if f"{name}_scale_2" in tensors:
        values = dequantize_weights(NVFP4, tensors[name], tensors[f"{name}_scale"])
        return values * tensors[f"{name}_scale_2"]
    scale = tensors.get(f"{name}_scale_inv")
    return tensors[name] if scale is None else dequantize(tensors[name], scale, _BLOCK)


def with_a_fault(folder, copy):
    """As if the experts' second product skipped the last 32 bytes of each row."""
    shutil.copytree(folder, copy)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if ".experts." in name and name.endswith("down_proj.weight"):
            tensor.view(torch.uint8)[:, -32:] = 0
    save_file(tensors, copy / "model.safetensors")
    return copy


def judge(folder):
    """The checkpoint's very weights, in float32 transformers."""
    model, tensors = _new_model(folder).eval(), load_file(folder / "model.safetensors")
    for name, weight in _by_checkpoint_name(model):
        weight.copy_(_weight(tensors, name))
    return Judge.of_transformers(_excerpts(_corpus()[1], 48, _CONTEXT, random.Random(2)), model)
