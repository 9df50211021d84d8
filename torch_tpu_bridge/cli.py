"""The command line. Results go to standard output, and all else to standard error."""

import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

import torch_tpu_bridge as ttb

from .errors import extra
from .tools.bench.records import BenchSettings

_app = Typer(
    help="Run unmodified PyTorch models on TPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# The options of `generate` and `chat` that go to `load` as they are.
_LOAD_OPTIONS = (
    "dtype",
    "tensor_parallel",
    "pipeline_parallel",
    "expert_parallel",
    "max_model_len",
    "attention",
    "load_format",
    "revision",
    "trust_remote_code",
    "layer_loop",
    "quantization",
    "kv_cache_dtype",
    "adapter",
)
_Dtype = Annotated[str, Option(help="auto, bfloat16 or float32.")]
_TensorParallel = Annotated[int | None, Option(help="How many devices to use. All, by default.")]
_PipelineParallel = Annotated[int, Option(help="How many pipeline stages to partition the layers into.")]
_ExpertParallel = Annotated[bool, Option("--expert-parallel", help="Give each device whole experts.")]
_LayerLoop = Annotated[bool, Option(help="Compile repeated layers once, as a loop.")]
_CompileCache = Annotated[str | None, Option(help="The folder for compiled programs.")]
_MaxModelLen = Annotated[int | None, Option(min=1, help="The most tokens of prompt and continuation.")]
_Quantization = Annotated[str | None, Option(help="Round the weights as they load: int8, w8a8, fp8 or int4.")]
_CacheDtype = Annotated[str | None, Option(help="Hold the KV cache in fp8 or int8.")]
_Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
_TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's code.")]


def _shared_options(
    max_new_tokens: Annotated[int | None, Option(help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that add up to this.")] = None,
    min_p: Annotated[float | None, Option(help="Leave out tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages tokens seen already.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be given several times.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past an end-of-sequence token.")] = False,
    dtype: _Dtype = "auto",
    tensor_parallel: _TensorParallel = None,
    max_model_len: _MaxModelLen = None,
    attention: Annotated[str, Option(help="auto, pallas or xla.")] = "auto",
    load_format: Annotated[str, Option(help="auto, or dummy for random weights.")] = "auto",
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
    layer_loop: _LayerLoop = True,
    compile_cache: _CompileCache = None,
    quantization: _Quantization = None,
    kv_cache_dtype: _CacheDtype = None,
    adapter: Annotated[str | None, Option(help="A PEFT LoRA folder or hub name.")] = None,
    pipeline_parallel: _PipelineParallel = 1,
    expert_parallel: _ExpertParallel = False,
) -> None:
    """The options of every command that generates."""


def _generating_command(function: Callable[..., None]) -> None:
    """Register a command that also takes the options of `_shared_options`.

    Typer reads a command's options from its signature, so put the shared ones in place of `**options`.
    """
    *own, _ = inspect.signature(function).parameters.values()
    shared = inspect.signature(_shared_options).parameters.values()
    function.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    _app.command(function.__name__.lstrip("_"))(function)


_Name = Annotated[str, Argument(help="A folder, or a name on the Hugging Face hub.")]


@_generating_command
def _generate(model: _Name, prompt: Annotated[str, Argument(help="The text to continue.")], **options: Any) -> None:
    """Continue a prompt. Sampling options that are not given come from the checkpoint."""
    loaded = _load(model, options)
    _print_stream(loaded.stream(prompt, **options))


@_generating_command
def _chat(
    model: _Name,
    message: Annotated[str | None, Argument(help="Answer this and exit, in place of reading messages.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    **options: Any,
) -> None:
    """Talk with a model. Each line of standard input is a message."""
    loaded = _load(model, options)
    history = [] if system is None else [{"role": "system", "content": system}]
    messages = _read_messages() if message is None else [message]
    for text in messages:
        history.append({"role": "user", "content": text})
        answer = _print_stream(_answer(loaded, history, options))
        history.append({"role": "assistant", "content": answer})


@_app.command("check")
def _check(
    model: _Name,
    shrink: Annotated[
        bool | None, Option(help="Compare a smaller copy with random weights. The default above a billion parameters.")
    ] = None,
    tensor_parallel: Annotated[int, Option(help="How many devices to use.")] = 1,
    max_model_len: _MaxModelLen = None,
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
) -> None:
    """Say whether a model works: its route, missing operators, and how far it is from eager PyTorch. Needs no TPU."""
    _set_up_vllm()
    from .tools.check import TOLERANCE, check
    from .weights.source import Source

    result = check(Source.at(model, revision, trust_remote_code), shrink, max_model_len, tensor_parallel)
    if result.loaded_as:
        print("load runs:", result.loaded_as)
    if result.served_as:
        print("vllm serve runs:", result.served_as)
    if result.served_difference is not None:
        print(f"Largest difference of that class from eager PyTorch: {result.served_difference:.2g}")
    print("Route:", result.compatibility.route or "none")
    print("Why:", *result.compatibility.reasons)
    print("Missing operators:", ", ".join(result.compatibility.missing_operators) or "none")
    if result.shrunk:
        original_size, shrunk_size = result.shrunk
        print(f"Compared: a copy shrunk from {original_size:,} to {shrunk_size:,} parameters, with random weights")
    if result.difference is not None:
        difference = f"{result.difference:.2g} in a log-probability"
        print(f"Largest difference from eager PyTorch: {difference} ({TOLERANCE} passes)")
        print("First layer that diverges:", result.first_diverging or "none")
    print("It works." if result else "It does not work.")
    raise Exit(0 if result else 1)


@_app.command("plan")
def _plan(
    model: _Name,
    tpu: Annotated[str, Option(help="A Cloud TPU name, such as v6e-8.")],
    tokens: Annotated[
        list[int] | None, Option(help="The size of a step to report. May be given several times.")
    ] = None,
    max_model_len: _MaxModelLen = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences in one step. 256 by default.")] = None,
    dtype: _Dtype = "auto",
    tensor_parallel: _TensorParallel = None,
    layer_loop: _LayerLoop = True,
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
    quantization: _Quantization = None,
    kv_cache_dtype: _CacheDtype = None,
    pipeline_parallel: _PipelineParallel = 1,
    expert_parallel: _ExpertParallel = False,
    data_parallel: Annotated[
        int, Option(help="With --expert-parallel, how many attention groups of --tensor-parallel devices.")
    ] = 1,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Say whether a model fits a TPU, with its memory and bounds on its speed. Needs its config, and no TPU."""
    options = {name: value for name, value in locals().items() if name not in ("model", "as_json")}
    os.environ["JAX_PLATFORMS"] = "cpu"  # a TPU that is here stays free
    _set_up_vllm()
    options["tokens"] = tokens or None
    result = ttb.plan(model, **options)
    print(json.dumps(result.as_dict(), indent=2) if as_json else result)


@_app.command("precompile", context_settings={"allow_extra_args": True})
def _precompile(
    context: Context,
    model: _Name,
    tpu: Annotated[str | None, Option(help="A Cloud TPU name, such as v6e-8. The devices here, by default.")] = None,
    vllm: Annotated[
        bool, Option("--vllm", help="For vllm serve and not for load. Give vLLM's flags after --.")
    ] = False,
    max_model_len: _MaxModelLen = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences in one step.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="The most tokens in one step.")] = None,
    dtype: _Dtype = "auto",
    tensor_parallel: Annotated[int | None, Option(help="How many devices to use. All, or one with --vllm.")] = None,
    layer_loop: _LayerLoop = True,
    compile_cache: _CompileCache = None,
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
    quantization: _Quantization = None,
    kv_cache_dtype: _CacheDtype = None,
    pipeline_parallel: _PipelineParallel = 1,
    expert_parallel: _ExpertParallel = False,
) -> None:
    """Fill the compile cache, so that the model starts with nothing to compile. Needs its config, and no TPU."""
    if tpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    from .compile_cache.store import DiskCache
    from .weights.source import Source

    store = DiskCache.at(compile_cache or True)
    source = Source.at(model, revision, trust_remote_code)
    if vllm:
        if not find_spec("vllm"):
            raise ttb.UnsupportedError(f"--vllm needs vLLM. {extra('vllm')}.")
        _set_up_vllm()
        source.config()
        from .vllm_plugin.precompile import precompile as through_vllm

        values = {
            "max-model-len": max_model_len,
            "max-num-seqs": max_num_seqs,
            "dtype": dtype,
            "revision": revision,
            "max-num-batched-tokens": max_num_batched_tokens,
            "tensor-parallel-size": tensor_parallel,
            "quantization": quantization,
            "kv-cache-dtype": kv_cache_dtype,
            "pipeline-parallel-size": pipeline_parallel,
        }
        flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
        if trust_remote_code:
            flags.append("--trust-remote-code")
        if expert_parallel:
            flags.append("--enable-expert-parallel")
        flags += context.args
        count = through_vllm(model, tpu, flags, {"compile_cache": compile_cache or True, "layer_loop": layer_loop})
    elif context.args:
        raise ttb.InputError(f"{' '.join(context.args)} is not understood. vLLM's flags need --vllm.")
    else:
        from .runtime.config import EngineConfig
        from .tools.precompile import precompile, target_devices
        from .wrappers.options import CompileOptions

        engine_config = EngineConfig(
            source,
            dtype=dtype,
            max_model_len=max_model_len,
            max_num_seqs=64 if max_num_seqs is None else max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
        )
        compiler, memory = target_devices(tpu, tensor_parallel, store, pipeline_parallel)
        options = CompileOptions(compiler, layer_loop=layer_loop, expert_parallel=expert_parallel)
        count = precompile(engine_config, options, memory)
    print(f"Compiled {count} program(s) that were not yet in {store.folder}.")


@_app.command("bench")
def _bench(
    model: Annotated[
        str | None, Argument(help="The model to time: a folder or a hub name. By default, one with random weights.")
    ] = None,
    sequences: Annotated[int | None, Option(min=1, help="The size of a batch. 64 on a TPU, and 2 elsewhere.")] = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens in each of the kernel's sequences. 4,096 on a TPU, and 64 elsewhere.")
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens in each of the model's prompts.")] = 32,
    new_tokens: Annotated[int, Option(min=1, help="Tokens that the model generates for each.")] = 64,
    tensor_parallel: _TensorParallel = None,
    load_format: Annotated[str, Option(help="auto, or dummy for random weights.")] = "auto",
    trust_remote_code: _TrustRemoteCode = False,
    only: Annotated[
        list[str] | None, Option(help="Run the checks with this in their names. May be given several times.")
    ] = None,
    timeout: Annotated[int, Option(min=1, max=10**6, help="The most seconds for one check.")] = 900,
    report: Annotated[Path, Option(help="Where to write the report.")] = Path("bench-report.md"),
) -> None:
    """Check and measure the devices here, and write a report to paste into a bug. Exits with 1 if a check fails."""
    from .tools.bench.run import run

    if load_format not in ("auto", "dummy"):
        raise ttb.InputError(f"load_format is {load_format!r}, but it must be auto or dummy.")
    with TemporaryDirectory() as scratch:
        settings = BenchSettings(
            Path(scratch),
            dict(os.environ),
            model=model,
            sequences=sequences,
            context=context,
            prompt_tokens=prompt_tokens,
            new_tokens=new_tokens,
            tensor_parallel=tensor_parallel,
            load_format=load_format,
            trust_remote_code=trust_remote_code,
        )
        status = run(partial(_bench_suite, settings), settings, only or (), timeout, report)
    raise Exit(status)


def _bench_suite(settings: BenchSettings) -> Any:
    """The entry of `bench`'s child process. `load` is looked up late, since that imports PyTorch."""
    from .tools.bench.suite import Suite

    return Suite(lambda *args, **options: ttb.load(*args, **options), settings)


@_app.command("doctor")
def _doctor() -> None:
    """Report versions, devices, the vLLM plugin's state, and conflicts. Exits with 1 if it finds a problem."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from .tools.doctor import examine

    report = examine()
    print(report.text())
    raise Exit(1 if report.notes else 0)


def _set_up_vllm() -> None:
    """Before vLLM is imported: have it use our platform, even beside a GPU, and keep its log off standard output."""
    os.environ.setdefault("MODEL_IMPL_TYPE", "vllm")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def _answer(model: "ttb.Model", history: list[dict[str, str]], options: dict[str, Any]) -> Iterator[str]:
    """Stream the next answer. Forget the oldest exchanges if the conversation has outgrown the model."""
    oldest = 1 if history[0]["role"] == "system" else 0  # the system message is never forgotten
    while True:
        try:
            return model.stream(history, **options)
        except ttb.InputError as error:
            if len(history) - oldest == 1:
                raise
            first_sentence = str(error).partition(". ")[0].rstrip(".")
            print(f"{first_sentence}. The oldest exchange is forgotten.", file=sys.stderr)
            del history[oldest : oldest + 2]


def _load(name: str, options: dict[str, Any]) -> "ttb.Model":
    """Load a model. Its options are taken out of `options`, and the rest are checked before the wait."""
    from .api.options import check

    loading = {option: options.pop(option) for option in _LOAD_OPTIONS}
    loading["compile_cache"] = options.pop("compile_cache") or True
    check(options)
    return ttb.load(name, **loading)


def _read_messages() -> Iterator[str]:
    """The lines of standard input that are not blank, with a prompt at a terminal."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _print_stream(pieces: Iterable[str]) -> str:
    """Print each piece as it comes, and return the whole text."""
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text


def main() -> None:
    """The `torch-tpu-bridge` entry point. A `BridgeError` is printed without a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        _app()
    except ttb.BridgeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
