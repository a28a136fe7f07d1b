"""Times the forward and backward pass of a Llama with random weights. Needs a GPU, PyTorch and Transformers.

The layers are those of Llama 3 8B. There are few of them, and the vocabulary is small, so that torch.compile is quick.
"""

import argparse
import copy
import importlib
import pathlib
import sys
import time

import timing
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

sys.path.append(str(pathlib.Path(__file__).parents[1]))
example = importlib.import_module("examples.pytorch.llama")  # torch.compile finds a function's globals by that name


def build(layers):
    # Traced, Transformers gives "sdpa" a dense mask, which rules out its fast kernels. A name of our own gets none.
    transformers.AttentionInterface.register("causal", sdpa_attention_forward)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": layers, "vocab_size": 8192}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, attn_implementation="causal"))
    return model.bfloat16()


def burst(model, tokens):
    """The host's time counts, as it does in training."""

    def step():
        torch.cuda.synchronize()
        start = time.perf_counter()
        example.logits_and_gradients(model, tokens)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()

    torch.manual_seed(0)
    theirs, tokens = build(options.layers), torch.randint(8192, (options.batch, options.length), device="cuda")
    models = {"PyTorch": theirs, "Hocket": example.on_hocket(theirs)}
    if not options.eager:
        models |= {f"{name}, compiled": torch.compile(model, fullgraph=True) for name, model in models.items()}
    print(f"{torch.cuda.get_device_name()}, bf16, {options.layers} layers, {options.batch} x {options.length} tokens")

    exact = example.logits_and_gradients(copy.deepcopy(theirs).float(), tokens)
    errors = {
        name: example.errors(example.logits_and_gradients(model, tokens), exact) for name, model in models.items()
    }
    seconds = timing.race({name: burst(model, tokens) for name, model in models.items()}, rounds=7)
    print(f"{'':>18} {'ms':>7} {'speed':>6}   error beside float32: logits, worst gradient")
    for name, (logits, gradients) in errors.items():
        speed = seconds["PyTorch"] / seconds[name]
        print(f"{name:>18} {seconds[name] * 1e3:7.2f} {speed:6.3f}   {logits:.2e} {gradients:.2e}")


if __name__ == "__main__":
    main()
