"""Train in PyTorch, and sample from the new weights with no compile.

python examples/live_weights.py
"""

import torch
from transformers import AutoModelForCausalLM

import torch_tpu_bridge as ttb

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"

sampler, policy = ttb.load(MODEL, max_model_len=64), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer, answers = torch.optim.Adam(policy.parameters(), 1e-4), []
ids = sampler.tokenizer(f"{PROMPT} cheese.", return_tensors="pt").input_ids
for _ in range(6):
    answers.append(sampler.generate(PROMPT, max_new_tokens=1, temperature=0)[0].text)
    policy(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    sampler.sync_weights(policy)
print([answers[0], answers[-1]])
