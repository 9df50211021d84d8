"""Evaluate a compiled model with lm-eval. It needs `pip install lm-eval`.

python examples/evaluation.py

The task is defined here, so that no data set is downloaded. A name such as "hellaswag" works in its place.
"""

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_tpu_bridge as ttb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "the United Kingdom": "London", "the Republic of Korea": "Seoul"}
ROWS = [{"country": country, "answer": index} for index, country in enumerate(CAPITALS)]
TASK = {
    "task": "capitals",
    "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)),
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_choice": list(CAPITALS.values()),
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}

model = ttb.compile(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"))
harness = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(MODEL), batch_size=2)
results = lm_eval.simple_evaluate(harness, tasks=[TASK], bootstrap_iters=0)
print("Accuracy:", results["results"]["capitals"]["acc,none"])
