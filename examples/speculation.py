"""Draft tokens from the prompt, and see how many are accepted. It needs the `vllm` extra.

python examples/speculation.py
"""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    guessing = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config=guessing, max_model_len=64, disable_log_stats=False
    )
    print(
        llm.generate("one two three four five six " * 3 + "one", SamplingParams(temperature=0, max_tokens=11))[0]
        .outputs[0]
        .text
    )
    print("Kept:", next(m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_accepted_tokens"))
