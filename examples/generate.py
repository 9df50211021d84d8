"""Generate, chat, stream and score: `python examples/generate.py [MODEL]`."""

import sys

import torch_tpu_bridge as ttb

model = ttb.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

# One batch: the first prompt is greedy, and the second is sampled.
prompts = ["The capital of France is", "Once upon a time"]
completions = model.generate(prompts, max_new_tokens=16, temperature=[0, 0.8], seed=1)
for prompt, completion in zip(prompts, completions, strict=True):
    print(prompt + completion.text)

for piece in model.stream([{"role": "user", "content": "Name three primary colours."}], max_new_tokens=32):
    print(piece, end="", flush=True)
print()

sentences = ["The cat sat on the mat.", "Mat the on sat cat the."]
for sentence, logprobs in zip(sentences, model.score(sentences), strict=True):
    print(f"{sum(logprobs):7.1f}  {sentence}")
