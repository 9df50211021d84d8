"""Write a trace that XProf opens. It needs the `vllm` extra.

python examples/profiling.py
"""

from pathlib import Path

from vllm import LLM

if __name__ == "__main__":
    settings = {"profiler": "torch", "torch_profiler_dir": "traces"}
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", profiler_config=settings, max_model_len=16)
    llm.start_profile()
    llm.generate("The capital of France is")
    llm.stop_profile()
    print(*Path("traces").rglob("*.xplane.pb"))
