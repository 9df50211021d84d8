"""The command line. Results go to standard output, and all else to standard error."""

import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

import torch_tpu_bridge as ttb

from .errors import extra

_app = Typer(
    help="Run unmodified PyTorch models on TPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_LOADING = "dtype tensor_parallel max_model_len attention load_format revision trust_remote_code layer_loop"
_LOADING += " quantization kv_cache_dtype adapter pipeline_parallel expert_parallel"
_Dtype = Annotated[str, Option(help="auto, bfloat16 or float32.")]
_Devices = Annotated[int | None, Option(help="How many devices to use. All, by default.")]
_Stages = Annotated[int, Option(help="How many stages to deal the layers out to.")]
_ByExpert = Annotated[bool, Option("--expert-parallel", help="Give each device whole experts.")]
_Loop = Annotated[bool, Option(help="Compile repeated layers once, as a loop.")]
_Folder = Annotated[str | None, Option(help="The folder for compiled programs.")]
_Length = Annotated[int | None, Option(min=1, help="The most tokens of prompt and continuation.")]
_Quantization = Annotated[str | None, Option(help="Round the weights as they load: int8, w8a8, fp8 or int4.")]
_CacheDtype = Annotated[str | None, Option(help="Hold the KV cache in fp8 or int8.")]
_Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
_Trust = Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's code.")]


def _shared(
    max_new_tokens: Annotated[int | None, Option(help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from the likeliest tokens that add up to this.")] = None,
    min_p: Annotated[float | None, Option(help="Leave out tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages tokens seen already.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be given several times.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past an end-of-sequence token.")] = False,
    dtype: _Dtype = "auto",
    tensor_parallel: _Devices = None,
    max_model_len: _Length = None,
    attention: Annotated[str, Option(help="auto, pallas or xla.")] = "auto",
    load_format: Annotated[str, Option(help="auto, or dummy for random weights.")] = "auto",
    revision: _Revision = None,
    trust_remote_code: _Trust = False,
    layer_loop: _Loop = True,
    compile_cache: _Folder = None,
    quantization: _Quantization = None,
    kv_cache_dtype: _CacheDtype = None,
    adapter: Annotated[str | None, Option(help="A PEFT LoRA folder or hub name.")] = None,
    pipeline_parallel: _Stages = 1,
    expert_parallel: _ByExpert = False,
) -> None:
    """The options of every command that generates."""


def _generating_command(function: Callable[..., None]) -> None:
    """Typer reads a command's options from its signature, so put the shared ones in place of `**options`."""
    *own, _ = inspect.signature(function).parameters.values()
    shared = inspect.signature(_shared).parameters.values()
    function.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    _app.command(function.__name__.lstrip("_"))(function)


_Name = Annotated[str, Argument(help="A folder, or a name on the Hugging Face hub.")]


@_generating_command
def _generate(model: _Name, prompt: Annotated[str, Argument(help="The text to continue.")], **options: Any) -> None:
    """Continue a prompt. Sampling options that are not given come from the checkpoint."""
    _show(_load(model, options).stream(prompt, **options))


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
    for text in _typed() if message is None else [message]:
        history.append({"role": "user", "content": text})
        history.append({"role": "assistant", "content": _show(_answer(loaded, history, options))})


@_app.command("check")
def _check(
    model: _Name,
    shrink: Annotated[
        bool | None, Option(help="Compare a smaller copy with random weights. The default above a billion parameters.")
    ] = None,
    tensor_parallel: Annotated[int, Option(help="How many devices to use.")] = 1,
    max_model_len: _Length = None,
    revision: _Revision = None,
    trust_remote_code: _Trust = False,
) -> None:
    """Say whether a model works: its route, missing operators, and how far it is from eager PyTorch. Needs no TPU."""
    _set_up_vllm()
    from .tools.check import TOLERANCE, check
    from .weights.source import Source

    found = check(Source.at(model, revision, trust_remote_code), shrink, max_model_len, tensor_parallel)
    if found.loaded_as:
        print("load runs:", found.loaded_as)
    if found.served_as:
        print("vllm serve runs:", found.served_as)
    if found.served_difference is not None:
        print(f"Largest difference of that class from eager PyTorch: {found.served_difference:.2g}")
    print("Route:", found.compatibility.route or "none")
    print("Why:", *found.compatibility.reasons)
    print("Missing operators:", ", ".join(found.compatibility.missing_operators) or "none")
    if found.shrunk:
        print("Compared: a copy shrunk from {:,} to {:,} parameters, with random weights".format(*found.shrunk))
    if found.difference is not None:
        print(
            f"Largest difference from eager PyTorch: {found.difference:.2g} in a log-probability ({TOLERANCE} passes)"
        )
        print("First layer that diverges:", found.first_diverging or "none")
    print("It works." if found else "It does not work.")
    raise Exit(0 if found else 1)


@_app.command("plan")
def _plan(
    model: _Name,
    tpu: Annotated[str, Option(help="A Cloud TPU name, such as v6e-8.")],
    tokens: Annotated[
        list[int] | None, Option(help="The size of a step to compile. May be given several times.")
    ] = None,
    max_model_len: _Length = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences in one step. 256 by default.")] = None,
    dtype: _Dtype = "auto",
    tensor_parallel: _Devices = None,
    layer_loop: _Loop = True,
    revision: _Revision = None,
    trust_remote_code: _Trust = False,
    quantization: _Quantization = None,
    kv_cache_dtype: _CacheDtype = None,
    pipeline_parallel: _Stages = 1,
    expert_parallel: _ByExpert = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Say whether a model fits a TPU, with its memory and bounds on its speed. Needs its config, and no TPU."""
    options = {name: value for name, value in locals().items() if name not in ("model", "as_json")}
    os.environ["JAX_PLATFORMS"] = "cpu"  # a TPU that is here stays free
    _set_up_vllm()
    options["tokens"] = tokens or None
    found = ttb.plan(model, **options)
    print(json.dumps(found.as_dict(), indent=2) if as_json else found)


@_app.command("precompile", context_settings={"allow_extra_args": True})
def _precompile(
    context: Context,
    model: _Name,
    tpu: Annotated[str | None, Option(help="A Cloud TPU name, such as v6e-8. The devices here, by default.")] = None,
    vllm: Annotated[
        bool, Option("--vllm", help="For vllm serve and not for load. Give vLLM's flags after --.")
    ] = False,
    max_model_len: _Length = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences in one step.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="The most tokens in one step.")] = None,
    dtype: _Dtype = "auto",
    tensor_parallel: Annotated[int | None, Option(help="How many devices to use. All, or one with --vllm.")] = None,
    layer_loop: _Loop = True,
    compile_cache: _Folder = None,
    revision: _Revision = None,
    trust_remote_code: _Trust = False,
    quantization: _Quantization = None,
    kv_cache_dtype: _CacheDtype = None,
    pipeline_parallel: _Stages = 1,
    expert_parallel: _ByExpert = False,
) -> None:
    """Fill the compile cache, so that the model starts with nothing to compile. Needs its config, and no TPU."""
    if tpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    from .compile_cache.store import DiskCache
    from .weights.source import Source

    store, source = DiskCache.at(compile_cache or True), Source.at(model, revision, trust_remote_code)
    if vllm:
        if not find_spec("vllm"):
            raise ttb.UnsupportedError(f"--vllm needs vLLM. {extra('vllm')}.")
        _set_up_vllm()
        source.config()
        from .vllm_plugin.precompile import precompile as through_vllm

        given = {"max-model-len": max_model_len, "max-num-seqs": max_num_seqs, "dtype": dtype, "revision": revision}
        given |= {"max-num-batched-tokens": max_num_batched_tokens, "tensor-parallel-size": tensor_parallel}
        given |= {"quantization": quantization, "kv-cache-dtype": kv_cache_dtype}
        given |= {"pipeline-parallel-size": pipeline_parallel}
        flags = [f"--{flag}={value}" for flag, value in given.items() if value is not None]
        flags += (
            ["--trust-remote-code"] * trust_remote_code + ["--enable-expert-parallel"] * expert_parallel + context.args
        )
        count = through_vllm(model, tpu, flags, {"compile_cache": compile_cache or True, "layer_loop": layer_loop})
    elif context.args:
        raise ttb.InputError(f"{' '.join(context.args)} is not understood. vLLM's flags need --vllm.")
    else:
        from .runtime.config import EngineConfig
        from .tools.precompile import precompile, target_devices
        from .wrappers.options import CompileOptions

        sizes = max_model_len, 64 if max_num_seqs is None else max_num_seqs, max_num_batched_tokens, None
        engine_config = EngineConfig(source, dtype, *sizes, quantization, kv_cache_dtype)
        compiler, memory = target_devices(tpu, tensor_parallel, store, pipeline_parallel)
        count = precompile(
            engine_config, CompileOptions(compiler, layer_loop=layer_loop, expert_parallel=expert_parallel), memory
        )
    print(f"Compiled {count} program(s) that were not yet in {store.folder}.")


@_app.command("bench")
def _bench(
    model: _Name = "HuggingFaceTB/SmolLM2-135M-Instruct",
    sequences: Annotated[int | None, Option(min=1, help="The size of a batch. 64 on a TPU, and 2 elsewhere.")] = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens in each of the kernel's sequences. 4,096 on a TPU, and 64 elsewhere.")
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens in each of the model's prompts.")] = 32,
    new_tokens: Annotated[int, Option(min=1, help="Tokens that the model generates for each.")] = 64,
    tensor_parallel: _Devices = None,
    load_format: Annotated[str, Option(help="auto, or dummy for random weights.")] = "auto",
    trust_remote_code: _Trust = False,
) -> None:
    """On the devices here: check the kernel against its twin, then measure its bandwidth and a model's speed."""
    from .parallel.mesh import make_mesh
    from .tools.bench import measure
    from .weights.checkpoint import Checkpoint
    from .weights.source import Source

    config = (source := Source.at(model, None, trust_remote_code)).config()
    if load_format != "dummy":
        Checkpoint(source, config)  # a fault in its files should not wait for the kernel's checks
    load = partial(ttb.load, model, load_format=load_format, trust_remote_code=trust_remote_code)
    for line in measure(load, make_mesh(tensor_parallel).size, sequences, context, prompt_tokens, new_tokens):
        print(line, flush=True)


@_app.command("doctor")
def _doctor() -> None:
    """Report versions, devices, the vLLM plugin's state, and conflicts. Exits with 1 if it finds a problem."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from .tools.doctor import examine

    print((found := examine()).text())
    raise Exit(1 if found.notes else 0)


def _set_up_vllm() -> None:
    """Before it is imported: have it use our platform, even beside a GPU, and keep its log off standard output."""
    os.environ.setdefault("MODEL_IMPL_TYPE", "vllm")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def _answer(model: "ttb.Model", history: list[dict[str, str]], options: dict[str, Any]) -> Iterator[str]:
    """Forget the oldest exchanges if the conversation has outgrown the model."""
    oldest = history[0]["role"] == "system"
    while True:
        try:
            return model.stream(history, **options)
        except ttb.InputError as error:
            if len(history) - oldest == 1:
                raise
            print(f"{str(error).partition('. ')[0].rstrip('.')}. The oldest exchange is forgotten.", file=sys.stderr)
            del history[oldest : oldest + 2]


def _load(name: str, options: dict[str, Any]) -> "ttb.Model":
    """Take the loading options out of `options`, and check the rest before the wait."""
    from .api.options import check

    loading = {option: options.pop(option) for option in _LOADING.split()}
    loading["compile_cache"] = options.pop("compile_cache") or True
    check(options)
    return ttb.load(name, **loading)


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        _app()
    except ttb.BridgeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
