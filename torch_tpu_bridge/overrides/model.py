"""A Flax class as a paged model. It is only ever built within a trace, so its parameters never have values."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import flax
import jax
import torch
from flax import nnx
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from ..blame import model_code
from ..compiler.ir import Program
from ..compiler.jaxprs import trace
from ..errors import UnsupportedError
from ..kernels.arrays import precision_for
from ..ops.tensor import jax_dtype
from ..tracing.named_weights import NamedWeights
from ..wrappers.options import CompileOptions
from ..wrappers.paged import PagedModel
from ..wrappers.paged_trace import HORIZONS
from .decoder import Decoder
from .inputs import AttentionMetadata, KVCaches


class _Skeleton(torch.nn.Module):
    """The parameters as a checkpoint names and shapes them, which is all that the loader needs of a model."""

    base_model_prefix = "model"
    _keys_to_ignore_on_load_unexpected = None

    def __init__(self, config: PreTrainedConfig, shapes: Mapping[tuple[Any, ...], Any], dtype: torch.dtype) -> None:
        super().__init__()
        for path, like in shapes.items():
            *parents, name = _name(path).split(".")
            owner: Any = self
            for parent in parents:
                owner = owner._modules.setdefault(parent, torch.nn.Module())
            shape = like.shape[::-1] if _is_transposed(path, like) else like.shape
            owner.register_parameter(name, torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")))
        tables = [_name(path) for path in shapes if path[-1] == "embedding"]
        tied = getattr(config, "tie_word_embeddings", False) and tables and ("lm_head", "kernel") in shapes
        self.config = config
        self.all_tied_weights_keys = {"lm_head.weight": tables[0]} if tied else {}


class FlaxModel(PagedModel):
    """A Flax override, through the same passes as any model. `untie` may edit its skeleton's tied weights."""

    impl = "flax_nnx"

    def __init__(
        self,
        kind: type,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        options: CompileOptions,
        untie: Callable[[Any], Any],
    ) -> None:
        self._kind = kind
        self._config = copy.deepcopy(config)
        self._dtype = jax_dtype(dtype)
        shapes: dict[tuple[Any, ...], Any] = {}
        jax.eval_shape(lambda: shapes.update({at: jax.typeof(p[...]) for at, p in _parameters(self._build()).items()}))
        self.module = untie(type(kind.__name__, (_Skeleton,), {})(config, shapes, dtype))
        weights = NamedWeights(self.module, self.module.all_tied_weights_keys)
        settings = flax.__version__, kind.__module__, kind.__qualname__
        super().__init__(self._trace_flax, weights, {}, options, *settings, cacheable=kind is Decoder)

    @property
    def implementation(self) -> str:
        return f"the Flax override {self._kind.__name__}"

    def _build(self) -> Any:
        with model_code():
            return self._kind(config=self._config, rngs=nnx.Rngs(0))

    def _trace_flax(self, count: int) -> Program:
        def logits(*arrays: Any) -> Any:
            *weights, token_ids, positions, horizons = arrays
            model = self._build()
            named = dict(zip(self.weights.tensors, weights, strict=True))
            for path, parameter in _parameters(model).items():
                weight = named[self.weights.names[_name(path)]]
                parameter.set_value(weight.T if _is_transposed(path, weight) else weight)
            for _, part in nnx.iter_graph(model):
                if isinstance(part, nnx.Embed):  # it alone keeps to the type that it was built with
                    part.dtype = self._dtype
            metadata = AttentionMetadata(positions, horizons)
            with model_code():
                out = model(kv_caches=KVCaches(), input_ids=token_ids, attention_metadata=metadata)
            if not isinstance(out, jax.Array) or out.shape[:-1] != (count,):
                raise UnsupportedError("__call__ must return logits, [tokens, vocabulary]")
            return out

        shapes = [jax.ShapeDtypeStruct(x.shape, self._dtype) for x in self.weights.tensors.values()]
        tokens = [jax.ShapeDtypeStruct((count,), "int32")] * 3
        with jax.default_matmul_precision(precision_for(self._dtype).name.lower()):
            return _transposing_late(trace(logits, *shapes, *tokens, weights=list(self.weights.tensors)))

    def _rope_thresholds(self) -> list[tuple[str, int]]:
        settings = getattr(self._config, "rope_parameters", None) or {}
        kind = settings.get("rope_type")
        if kind == "dynamic":
            return [(kind, self._config.max_position_embeddings)]
        if kind == "longrope":
            return [(kind, settings["original_max_position_embeddings"])]
        if self._kind is not Decoder and any(value.name == HORIZONS for value in self.graph().body.arguments):
            return [("own", 0)]
        return []

    def _pytorch_class(self) -> Any:
        return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self._config), object)


def _transposing_late(program: Program) -> Program:
    """Move each kernel's transpose to its first use. Ahead of all the layers, it would keep them from looping."""
    inputs = set(program.inputs)
    waiting = {}
    nodes = []
    for node in program.nodes:
        if node.name == "transpose" and node.inputs[0] in inputs:
            waiting[node.outputs[0]] = node
        else:
            nodes += [*(waiting.pop(value) for value in node.inputs if value in waiting), node]
    return Program(program.inputs, nodes, program.outputs)


def _parameters(model: nnx.Module) -> dict[tuple[Any, ...], nnx.Param]:
    return {path: part for path, part in nnx.iter_graph(model) if isinstance(part, nnx.Param)}


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, (*path[:-1], "weight" if path[-1] in ("embedding", "kernel", "scale") else path[-1])))


def _is_transposed(path: tuple[Any, ...], array: Any) -> bool:
    return path[-1] == "kernel" and array.ndim == 2
