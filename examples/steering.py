"""Steer a compiled model by adding a direction to one layer's activations: `python examples/steering.py`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_tpu_bridge as ttb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 20

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = ttb.compile(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
layer = model.model.layers[LAYER]


def activation(text: str) -> torch.Tensor:
    """The layer's output for the last token."""
    seen = []
    with layer.register_forward_hook(lambda module, args, output: seen.append(output)):
        model(**tokenizer(text, return_tensors="pt"))
    return seen[0][0, -1]


direction = activation("I love the ocean") - activation("I love the city")
inputs = tokenizer("My favourite place is the", return_tensors="pt")

# The hook runs on the host at every token, so a new strength compiles nothing.
layer.register_forward_hook(lambda module, args, output: output + strength * direction)
for strength in 0.0, 0.7:
    print(strength, tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0]))
