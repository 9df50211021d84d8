"""Find the text nearest to a question. It needs the `vllm` extra.

python examples/embeddings.py
"""

import numpy as np
from vllm import LLM

TEXTS = ["Paris is in France.", "Cats sleep all day.", "TPUs multiply matrices."]

if __name__ == "__main__":
    results = LLM("sentence-transformers/all-MiniLM-L6-v2").embed(["Which pet naps the most?", *TEXTS])
    question, *others = (np.array(result.outputs.embedding) for result in results)
    print("Nearest:", TEXTS[np.argmax(np.stack(others) @ question)])
