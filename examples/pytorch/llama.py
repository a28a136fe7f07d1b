"""Runs a Llama on Hocket's attention, products and norms. Needs PyTorch and Hugging Face Transformers."""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import hocket.torch


def on_hocket(model):
    return hocket.torch.accelerate(copy.deepcopy(model))


def logits_and_gradients(model, tokens):
    output = model(tokens, labels=tokens)
    return output.logits.detach(), *torch.autograd.grad(output.loss, list(model.parameters()))


def errors(found, expected):
    """The relative error of the logits, and the largest of any parameter's gradient."""
    logits, *gradients = (float((x.float() - y).norm() / y.norm()) for x, y in zip(found, expected, strict=True))
    return logits, max(gradients)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 100}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)).to(device)
    tokens = torch.randint(100, (2, 24), device=device)
    found, expected = (logits_and_gradients(each, tokens) for each in (on_hocket(model), model))
    print("Beside PyTorch, logits differ by {:.1e} and gradients by at most {:.1e}".format(*errors(found, expected)))


if __name__ == "__main__":
    main()
