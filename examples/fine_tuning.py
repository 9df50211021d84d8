"""Fine-tune a LoRA adapter with Transformers' own `Trainer`. It needs `pip install peft`.

python examples/fine_tuning.py

The forward and backward passes run on the devices, and the optimizer on the host. Frozen weights are sent once.
"""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torch_tpu_bridge as ttb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
ids = tokenizer.encode(f"{PROMPT} cheese.")
data = [{"input_ids": ids, "labels": ids}]

torch.manual_seed(0)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), LoraConfig(lora_alpha=32))
with tempfile.TemporaryDirectory() as folder:
    # To the Trainer, the model is on the CPU.
    arguments = TrainingArguments(folder, max_steps=12, learning_rate=3e-3, logging_steps=3, use_cpu=True)
    Trainer(ttb.compile(model, gradients=True), arguments, train_dataset=data).train()

# The compiled model shares its weights with the original.
print(tokenizer.decode(model.eval().generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=1)[0]))
