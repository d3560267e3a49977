"""What four-bit activations cost a real model whose experts are in NVFP4. It needs no GPU.

    python -m benchmarks.activations [--texts 8]

The model runs in transformers, in bfloat16 with float32 sums, and the ops' reference rounds the
experts' inputs. Errors are against float32 on the same weights.
"""

import argparse

import torch
import transformers

from sm12x_plugin.ops.reference import through_nvfp4
from tests.gpu import real_model
from tests.gpu.judge import Judge, mean_error


class Linears(torch.overrides.TorchFunctionMode):
    """Sums in float32, and rounds the inputs of the experts, whose weights are in float32."""

    def __init__(self, rounded):
        self.rounded = rounded

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return function(*args, **kwargs or {})
        x, weight, *_ = args
        inputs = self.rounded(x.float()) if weight.dtype == torch.float32 else x.float()
        return function(inputs, weight.float()).to(x.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--texts", type=int, default=8, help="of 1024 tokens each")
    count = parser.parse_args().texts
    torch.set_num_threads(torch.multiprocessing.cpu_count())
    source, config, weights = real_model.published()
    real_model.quantize_all(weights, "nvfp4")
    model = real_model.in_float32(transformers.GraniteMoeForCausalLM, config, weights)
    model.set_experts_implementation("eager")
    judge = Judge.of_transformers(real_model.texts_for(source, count), model)
    exact = judge.exact(judge.texts)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if ".experts." in name else torch.bfloat16)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.float())
    for title, rounded in (("16 bits", lambda x: x), ("4 bits", through_nvfp4)):
        with Linears(rounded):
            error = mean_error(exact, judge.exact(judge.texts))
        print(f"Activations in {title}: log-probabilities are {error:.4f} off", flush=True)


if __name__ == "__main__":
    main()
