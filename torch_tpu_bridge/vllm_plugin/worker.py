"""The worker that vLLM's engine drives: devices, memory, warm-up and health."""

import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import torch
from torch.nn.utils.stateless import _reparametrize_module
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.lora.request import LoRARequest
from vllm.utils.network_utils import get_file_store_init_method
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager, FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from ..compile_cache.jit import Call, XlaCompiler, compile_all
from ..compile_cache.store import DiskCache
from ..errors import InputError
from ..parallel.hosts import from_each
from ..runtime.batch import BatchLimits
from ..runtime.cache import (
    cache_calls,
    check_cache_fit,
    logits_bytes,
    page_bytes,
    paged_groups,
    sequence_pages,
    serving_pages,
    state_bytes,
    token_capacity,
)
from ..runtime.memory import DeviceMemory, device_memory
from ..runtime.routes import make_step
from ..runtime.step import PagedStep, Step
from ..runtime.warm_up import first_guess, pages_beside_temporaries
from ..weights.faults import naming_damage
from ..wrappers.cache_groups import CrossAttentionGroup, SlidingWindowGroup, WindowLimits
from ..wrappers.options import CompileOptions, choose_attention
from .background import ServingPrograms
from .devices import worker_mesh
from .disaggregation.messages import WorkerLayout
from .features.enabled import Features
from .features.images import Images
from .features.kv_transfer import KVTransfer
from .features.lora import Adapters
from .features.pooling import Pooling
from .features.protocol import LoadedModel
from .features.recurrent_state import RecurrentState
from .features.speculation import Speculation
from .features.transcription import Transcription
from .models.selection import load_model, logger
from .parallel_config import KEY, ParallelConfig, show_as_single_device
from .profiler import Profiler
from .runner import Runner
from .trainer_calls import TrainableWorker

# The keys of --additional-config that we read.
_SETTINGS = "attention", "attention_groups", "background_compile", "compile_cache", "layer_loop"

# The attributes through which a worker holds memory.
_HOLDERS = "runner _programs _model _params _step _options _features _updates _sleeping_weights _transfer_engine"


class BridgeWorker(TrainableWorker):
    """One process's share of a model. vLLM calls its methods in about the order in which they stand here."""

    compiled = 0  # how many programs were not in the compile cache
    _compile_seconds = 0.0
    _step_limits: BatchLimits | None = None
    _programs: ServingPrograms | None = None
    _program_room: int | None = None  # what the KV cache leaves for the programs, if we have chosen its size
    _loads = True
    _owns_process_group = True  # PyTorch's, which a trainer may have made

    def init_device(self) -> None:
        if multiprocessing.parent_process():  # PyTorch's thread pool does not survive a fork
            torch.set_num_threads(1)
        own: Any = self.vllm_config.additional_config
        self._background_compile = own.get("background_compile", False)
        if not isinstance(self._background_compile, bool):
            raise InputError(f"background_compile is {self._background_compile!r}, but it must be true or false.")
        show_as_single_device(self.parallel_config)
        parallel = ParallelConfig.of(self.vllm_config)
        compiler = self._compiler(parallel, DiskCache.at(own.get("compile_cache", True)))
        self.device = torch.device("cpu")
        self._mesh = compiler.mesh
        self._options = CompileOptions(
            compiler,
            attention=choose_attention(own.get("attention", "auto"), self._mesh),
            layer_loop=own.get("layer_loop", True),
            expert_parallel=parallel.expert_parallel,
            attention_groups=parallel.attention_groups,
            window_limits=self._window_limits(),
        )
        self._features = Features(self.vllm_config)
        self._profiler = Profiler(self.vllm_config.profiler_config, lambda: self.runner.settle())
        kind = self._mesh.devices.flat[0].device_kind
        logger.info("Running on %d %s device(s): %s.", self._mesh.size, kind, self._mesh.device_ids.tolist())
        if backend := self.vllm_config.attention_config.backend:  # vLLM itself sets this for some models
            logger.warning("Attention runs in torch-tpu-bridge's own kernel, and not in %s.", backend.name)
        if unknown := sorted(own.keys() - {KEY, *_SETTINGS}):  # another plugin's, perhaps
            warnings.warn(f"Of --additional-config, we read {', '.join(_SETTINGS)}, not {unknown}.", stacklevel=1)
        # vLLM's layers ask for their process group, even a group of one.
        self._owns_process_group = not (parallel.is_launched and torch.distributed.is_initialized())
        init_distributed_environment(1, 0, get_file_store_init_method(), 0, "gloo")
        ensure_model_parallel_initialized(1, 1)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with (
            set_current_vllm_config(self.vllm_config),
            naming_damage(self.model_config.model, "*.safetensors", "*.bin"),
        ):
            options = self._options
            for feature in self._features:
                options = feature.compile_options(options)
            room = min(from_each(self._room()))  # every host must make the same number of state slots
            self._model, self._params = load_model(self.vllm_config, options, self._limits(), room, self._loads)
            self._features.load(self._loaded)
        kept = "float32" if self._model.has_state_table else "the type that the model's code gives it"
        dtype = self.cache_config.mamba_ssm_cache_dtype
        if dtype not in ("auto", kept):  # vLLM may have set this too
            logger.warning("A recurrent state is kept in %s, which may not be %s.", kept, dtype)
        reason = self._model.why_prefixes_differ(self.model_config.max_model_len)
        if reason and self.cache_config.enable_prefix_caching:  # the scheduler is made after this, from the same config
            logger.info("Prefix caching is off for this model, since %s.", reason)
            self.cache_config.enable_prefix_caching = False

    def get_model(self) -> torch.nn.Module:
        return self._model.module

    def apply_model[T](self, fn: Callable[[torch.nn.Module], T]) -> T:
        """Call `fn` on the module, with meta tensors for its parameters.

        The weights are on the devices. Reading what is left of them on the host must fail, and not give rubbish.
        """
        module = self.get_model()
        blanks = {name: torch.empty(p.shape, dtype=p.dtype, device="meta") for name, p in module.named_parameters()}
        with _reparametrize_module(module, blanks, tie_weights=True):
            return fn(module)

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self._features.find(Transcription):
            return ("transcription",)
        pooling = self._features.find(Pooling)
        return pooling.tasks() if pooling else ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], WorkerLayout] | None:
        """This worker's transfer server and page sizes, by pipeline and tensor-parallel rank as vLLM counts them."""
        transfer = self._features.find(KVTransfer)
        return {(0, self.rank): transfer.listen()} if transfer else None

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """The KV cache as vLLM is to see it: each of our cache groups is one layer with large pages."""
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.uint8,
            state_content_bytes=self._page_bytes() // self.cache_config.block_size,
        )
        layers = {}
        for index, group in enumerate(paged_groups(self._model)):
            layer = FullAttentionManager.layer_config(spec)
            if isinstance(group, SlidingWindowGroup):
                layer = SlidingWindowManager.layer_config(spec, sliding_window=group.window)
            elif isinstance(group, CrossAttentionGroup):
                layer = CrossAttentionManager.layer_config(spec)
            layers[f"layers.{index}.group"] = layer
        if state := self._features.find(RecurrentState):
            layers[f"layers.{len(layers)}.state"] = state.layer_config(self._page_bytes())
        return layers

    def determine_available_memory(self) -> int:
        """The bytes for the KV cache on each device: what the weights and the programs' working memory leave."""
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        room = min(from_each(self._room()))
        step = self._make_step()
        reported = step.compiler.store.within("working bytes")
        least = sequence_pages(self._model, step.limits) + 1
        pages = self._pages_within(room - max(first_guess(room, room - self._cache_bytes(least)), reported.read() or 0))
        is_set = self.cache_config.num_gpu_blocks_override is not None
        is_refused = pages < least  # or vLLM shortens the context
        if not (self.model_config.enforce_eager or is_set or is_refused):
            pages = pages_beside_temporaries(
                pages, room, self._pages_within, self._cache_bytes, self._working_bytes, reported
            )
            self._program_room = room - self._cache_bytes(pages)
        return pages * self._page_bytes()

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        groups = [list(group.kv_cache_specs) for group in kv_cache_config.kv_cache_groups]
        assert groups == [[name] for name in self.get_kv_cache_layer_configs()], f"vLLM regrouped the cache: {groups}"
        pages = kv_cache_config.num_blocks
        self._pages = pages
        check_cache_fit(self._model, pages, self.cache_config.block_size, self._memory().free)
        count = self._options.attention_groups
        if count > 1:
            tokens = token_capacity(self._model, self._limits(), pages - 1)
            logger.info("Each of %d attention groups caches %d tokens: %d in all.", count, tokens, count * tokens)
        step = self._make_step()
        if self._loads:
            for feature in self._features:
                feature.allocate(pages)
            seed = self.model_config.seed
            self.runner = Runner(step, self._params, pages, self._most_logprobs(), seed, self._features)
            self._serve_trainers()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        if not self.model_config.enforce_eager:
            programs = self._compile(self._pages)
            if self._loads:
                self.runner.warm_up(programs.ready)
            else:
                self.compiled += compile_all(self._loading_calls())
            logger.info("Compiled %d program(s) that were not in the compile cache.", self.compiled)
            programs.announce()
        return CompilationTimes(self._compile_seconds, 0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        self._profiler.step()
        if self._programs and self._programs.compiling and self._is_awake:
            self._programs.admit(self.runner.probe, self._program_room)
        result = self.runner.execute(scheduler_output)
        return result and self._features.with_transfers(result)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput | ModelRunnerOutput:
        return self._features.with_transfers(self.runner.sample(grammar_output))

    def probe_forward(self) -> str | None:
        if not self._is_awake:
            return "The engine is asleep."
        try:
            self.runner.probe()
        except Exception as error:  # vLLM wants the failure as text
            return repr(error)
        return None

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        speculation = self._features.find(Speculation)  # type: ignore[type-abstract]
        return speculation.proposed if speculation else None

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return self._adapters().add(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters().remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._adapters().pin(lora_id)

    def list_loras(self) -> set[int]:
        return {*self._adapters().loaded}

    def take_stale(self) -> bool:
        """Whether the scheduler must drop its prefix cache. Asking clears the flag."""
        stale = self._features.stale
        self._features.stale = False
        return stale

    def scheduling(self) -> tuple[Any, Any]:
        """Whether prefix caching and chunked prefill are still on, now that the model is known."""
        return self.cache_config.enable_prefix_caching, self.scheduler_config.enable_chunked_prefill

    def profile(self, is_start: bool = True, profile_prefix: str | None = None, **options: Any) -> None:
        self._profiler.switch(is_start, profile_prefix, **options)

    def reset_encoder_cache(self) -> None:
        if images := self._features.find(Images):
            images.forget()

    def shutdown(self) -> None:
        if hasattr(self, "_profiler"):
            self._profiler.stop()
        if self._programs:
            self._programs.cancel()
        self.shutdown_weight_transfer_engine()
        for name in _HOLDERS.split():
            vars(self).pop(name, None)
        self.model_runner = None
        destroy_model_parallel()
        if self._owns_process_group:
            destroy_distributed_environment()

    def _compiler(self, parallel_config: ParallelConfig, store: DiskCache) -> XlaCompiler:
        replica = self.parallel_config.data_parallel_rank_local or 0
        if parallel_config.is_launched:
            replica = int(os.environ.get("LOCAL_RANK", 0))
        return XlaCompiler.of(worker_mesh(parallel_config, self.rank, replica), store)

    def _loaded(self) -> LoadedModel:
        return LoadedModel(
            self._model,
            self._params,
            self._limits(),
            free_bytes=self._room(),
            invalidate=self._features.invalidate,
            adapter_version=lambda request: self._adapters().version(request),
        )

    def _adapters(self) -> Adapters:
        if not (adapters := self._features.find(Adapters)):
            raise InputError("Adapters need --enable-lora.")
        return adapters

    def _window_limits(self) -> WindowLimits | None:
        if self.scheduler_config.disable_hybrid_kv_cache_manager:
            return None
        return WindowLimits(self.model_config.max_model_len, self.vllm_config.max_in_flight_tokens)

    def _most_logprobs(self) -> int:
        most = self.model_config.max_logprobs
        return self._model.vocab_size if most < 0 else min(most, self._model.vocab_size)

    def _make_step(self) -> Step:
        """The step for the limits as they are now. It keeps its programs for as long as those stay."""
        if self._limits() != self._step_limits:
            self._step_limits = self._limits()
            self._step = make_step(self._model, self._step_limits)
            self._step.sampler.logprobs_mode = self.model_config.logprobs_mode
            for feature in self._features:
                feature.start(self._step)
        return self._step

    def _warm_up_calls(self, pages: int) -> list[Call]:
        calls = self._step.calls(pages, self._most_logprobs())
        for feature in self._features:
            calls = feature.warm_up(calls, self._step, pages)
        return calls

    def _loading_calls(self) -> list[Call]:
        """The programs that a start with weights runs before its warm-up."""
        models = [*filter(None, (self._model, self._features.draft))]
        size = self.cache_config.block_size
        zeros = [call for model in models for call in cache_calls(model, self._pages, size)]
        return zeros + [call for model in models for call in model.loading_calls()]

    def _compile(self, pages: int) -> ServingPrograms:
        """The programs for the step as it is now, and a cache of this size."""
        if self._programs:
            if (self._programs.step, self._programs.pages) == (self._step, pages):
                return self._programs
            self._programs.cancel()
            self._programs = None
        start = time.perf_counter()
        calls = self._warm_up_calls(pages)
        others = [memory for feature in self._features for memory in feature.program_memory()]
        self._programs = ServingPrograms(self._step, pages, calls, others, self._serves_early())
        self.compiled += self._programs.compiled
        self._compile_seconds += time.perf_counter() - start
        return self._programs

    def _serves_early(self) -> bool:
        """Whether the smaller buckets may compile in the background.

        Hosts would not agree on which are ready. On the dense route no program can stand in for another, and a draft
        model packs batches of its own.
        """
        is_possible = jax.process_count() == 1 and isinstance(self._step, PagedStep) and not self._features.draft
        return self._background_compile and self._loads and is_possible

    def _working_bytes(self, pages: int) -> int:
        """What the programs for a cache of this size need on each device, beside it and the weights."""
        return self._compile(pages).working_bytes()

    def _pages_within(self, budget: int) -> int:
        size = self.cache_config.block_size
        share = max(page_bytes(self._model, size), size) / self._page_bytes()
        return serving_pages(budget, self._model, self._limits(), share)

    def _cache_bytes(self, pages: int) -> int:
        """A cache's bytes on each device, with the logits and any recurrent state, and without vLLM's empty page."""
        size = self.cache_config.block_size
        each = sum(page_bytes(model, size) for model in (self._model, self._features.draft) if model)
        return (pages - 1) * each + state_bytes(self._model) + logits_bytes(self._model, self._limits())

    def _memory(self) -> DeviceMemory:
        return device_memory(self._mesh)

    def _room(self) -> int:
        """The bytes still to be had on each device. On a CPU, the share is of what other programs have left."""
        total, free = self._memory()
        share = self.cache_config.resolved_gpu_memory_utilization
        return int(free * share if self._mesh.devices.flat[0].platform == "cpu" else free - total * (1 - share))

    def _page_bytes(self) -> int:
        """A page's bytes on each device, and never 0: vLLM divides by it, and a recurrent model's pages are empty."""
        size = self.cache_config.block_size
        draft = self._features.draft
        return max(page_bytes(self._model, size), size) + (page_bytes(draft, size) if draft else 0)

    def _limits(self) -> BatchLimits:
        scheduler = self.scheduler_config
        length = self.model_config.max_model_len
        tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * length)
        limits = BatchLimits.on(self._mesh, length, scheduler.max_num_seqs, tokens, self.cache_config.block_size)
        drafts = self.vllm_config.num_speculative_tokens
        return replace(limits, drafts=drafts, samples_in_step=not drafts and self.model_config.runner_type != "pooling")
