"""Generate with vLLM's engine on the bridge. It needs the `vllm` extra.

    python examples/serve.py

`vllm serve HuggingFaceTB/SmolLM2-135M-Instruct` puts the same engine behind the OpenAI API.
"""

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams


def main() -> None:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512, max_num_batched_tokens=64)
    requests = {
        "What is the capital of France?": SamplingParams(temperature=0, max_tokens=16),
        "Write a line of verse about the sea.": SamplingParams(temperature=0.8, min_p=0.1, seed=1, max_tokens=24),
        "Is snow white?": SamplingParams(structured_outputs=StructuredOutputsParams(choice=["Yes", "No"])),
    }
    conversations = [[{"role": "user", "content": question}] for question in requests]
    for question, result in zip(requests, llm.chat(conversations, list(requests.values())), strict=True):
        print(question, "->", result.outputs[0].text)


if __name__ == "__main__":  # vLLM may start its engine by importing this file again
    main()
