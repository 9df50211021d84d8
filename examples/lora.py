"""Serve a LoRA adapter and its base model in one batch. It needs the `vllm` extra and PEFT.

python examples/lora.py
"""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"


def train(folder: str) -> None:
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), LoraConfig())
    ids = AutoTokenizer.from_pretrained(MODEL)(f"{PROMPT} cheese.", return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(20):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    llm = LLM(MODEL, enable_lora=True, max_model_len=64)
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        params, adapters = SamplingParams(temperature=0, max_tokens=1), [None, LoRARequest("cheese", 1, folder)]
        print([result.outputs[0].text for result in llm.generate([PROMPT] * 2, params, lora_request=adapters)])
