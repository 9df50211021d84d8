"""The code in the README and in `examples`, run as it stands."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import tiny

import torch_tpu_bridge as ttb

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
ENVIRONMENT = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
EXAMPLES = sorted(file.stem for file in (ROOT / "examples").glob("*.py"))
SLOW = "images", "lora", "speculation", "steering"  # each takes a minute or more, and other tests run its feature
PRINTED = {
    "embeddings": "Nearest: Cats sleep",
    "evaluation": "Accuracy: 1.0",
    "fine_tuning": "The capital of France is cheese",
    "generate": "The capital of France is Paris",
    "images": "blue",
    "live_weights": "[' paris', ' cheese']",
    "lora": "[' paris', ' cheese']",
    "override": "flax_nnx [",
    "profiling": ".xplane.pb",
    "serve": "Is snow white? -> ",
    "speculation": "two three four five six one two",
    "steering": "beach, where I can relax and unwind after a long\n0.7 My favourite place is the ocean",
    "training_step": "holds (64, 128) of the head's (256, 128).\nThe loss went from 5.6 to 0.",
}


def printed(*command, folder):
    return subprocess.check_output(command, cwd=folder, env=ENVIRONMENT, text=True)


@pytest.mark.e2e
@pytest.mark.parametrize("name", [tiny.long(name) if name in SLOW else name for name in EXAMPLES])
def test_an_example_does_what_it_says(name, tmp_path):
    assert PRINTED[name].lower() in printed(sys.executable, ROOT / "examples" / f"{name}.py", folder=tmp_path).lower()


@pytest.mark.e2e
def test_the_readmes_python_and_commands_run(tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", README)
    assert "Paris" in printed(sys.executable, "-c", code, folder=tmp_path)
    wanted = {"generate": "Paris", "doctor": "No problem", "plan": "fits on"}
    lines = [*map(shlex.split, re.findall(r"(?m)(?:^|/bin/)torch-tpu-bridge (.*)", README))]
    assert {line[0] for line in lines} == wanted.keys()
    for line in lines:
        assert wanted[line[0]] in printed(Path(sys.executable).with_name("torch-tpu-bridge"), *line, folder=tmp_path)


@pytest.mark.e2e
def test_the_quickstart_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    after = next(at for at, cell in enumerate(notebook.cells) if cell.source == "model.close()") + 1
    notebook.cells.insert(after, nbformat.v4.new_code_cell("import jax\nassert not jax.live_arrays()"))
    nbclient.NotebookClient(notebook, timeout=600).execute(
        cwd=str(tmp_path), env=ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2"}
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert re.search(
        r'(?s)Paris.* four, five.*{"city": "(Madrid|Paris|Rome)".*It matches eager PyTorch.*down to 0.00', text
    )
    assert re.search(r"(?s)'up.weight': \(512, 64\).*Generated: .* is Paris.*After 30 layers: ' Paris'", text)
    assert re.search(rf"(?s){tiny.SMOLLM}.*2 x cpu.*q_proj", html)
    assert "fits on v6e-4" in html
    bars = [output.data["text/plain"] for output in outputs if "widget" in " ".join(output.get("data", ()))]
    assert {"Loading weights", "Compiling"} <= {bar.partition(":")[0] for bar in bars}


def test_the_reference_has_every_public_name_and_argument():
    page = (ROOT / "docs/api.md").read_text()
    methods = [getattr(ttb.Model, name) for name in vars(ttb.Model) if not name.startswith("_")]
    missing = []
    for each in *(getattr(ttb, name) for name in ttb.__all__), *methods:
        names = [*inspect.signature(each).parameters] if inspect.isfunction(each) else []
        names += getattr(each, "__dataclass_fields__", ())
        missing += [name for name in (each.__name__, *names) if name != "self" and not re.search(rf"\b{name}\b", page)]
    assert not missing


def test_the_manuals_links_lead_somewhere():
    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            if not target.exists() or anchor not in (
                "",
                *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
            ):
                broken.append((page.name, path, anchor))
    assert not broken
