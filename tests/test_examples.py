import os
import subprocess
import sys
from pathlib import Path

import pytest

PRINTED = {
    "embeddings": "Nearest: Cats sleep",
    "images": "blue",
    "live_weights": "[' paris', ' cheese']",
    "lora": "[' paris', ' cheese']",
    "profiling": ".xplane.pb",
    "speculation": "two three four five six one two",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRINTED)
def test_an_example_does_what_it_says(name, tmp_path):
    file = Path(__file__).parents[1] / "examples" / f"{name}.py"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    printed = subprocess.check_output([sys.executable, file], cwd=tmp_path, env=environment, text=True)
    assert PRINTED[name].lower() in printed.lower()
