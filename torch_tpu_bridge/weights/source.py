"""Finds a model in a folder or on the hub, and reads its config, tokenizer and processor."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import list_repo_files
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.utils import cached_file

from .. import compat
from ..blame import ModelCodeError, model_code
from ..errors import BridgeError, CheckpointError, InputError
from . import hub
from .architecture import skipped_positions
from .faults import naming_damage, wrong_kind
from .quantization.formats import format_of, quantization_settings
from .remote_code import failure_of, own_classes, standing_in
from .rope_settings import keep_saved_theta

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
_VIDEO_MODELS = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
_LENGTH_NAMES = "max_position_embeddings", "max_target_positions", "max_seq_len"
_SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"
_LENGTH_IF_UNSTATED = 8192
_SCALED_ROPE_TYPES = "dynamic", "linear", "yarn"  # model cards that turn these on often leave the stated length alone


@dataclass(frozen=True)
class Source:
    """Where a model comes from: a folder or a hub repository, with the options for reading it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    code_revision: str | None = None
    token: bool | str | None = field(default=None, repr=False)
    cache_dir: str | None = None

    @staticmethod
    def at(name: object, revision: str | None, trust_remote_code: object) -> "Source":
        """Check a user's arguments, and make a source of them."""
        if name == "":
            raise InputError("The model's name is empty. Give a folder or a hub name.")
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"The model must be given as a folder or a hub name, not as {type(name).__name__}.")
        if trust_remote_code not in (True, False, None):
            raise InputError(f"trust_remote_code is {trust_remote_code!r}, but it must be True or False.")
        if not isinstance(revision, str | None):
            raise InputError(f"revision is {revision!r}, but it must be a branch, tag or commit, as a string.")
        path = os.path.expanduser(name)
        if os.path.isfile(path):
            if path.endswith(".gguf"):
                raise CheckpointError(wrong_kind(path, "config.json", [path]))
            raise CheckpointError(f"{path} is a file. Give the folder that holds it.")
        return Source(path, revision, bool(trust_remote_code))

    @contextmanager
    def reading(self, what: str, *patterns: str) -> Iterator[None]:
        """Turn any failure to read `what` into a `CheckpointError`.

        The libraries' errors seldom say which model they were reading, or which of the files that `patterns` fit.
        """
        try:
            with naming_damage(self.name, *patterns), compat.configs_in_any_encoding():
                yield
        except BridgeError:
            raise
        except Exception as error:
            first_paragraph = str(error).partition("\n\n")[0]
            cause = " ".join(first_paragraph.split()).rstrip(".")
            hub_fault = self.hub_status.fault if isinstance(error, OSError) else None
            advice = hub_fault or "Mend its files, or download them again."
            raise CheckpointError(f"Cannot read {what} of {self.name}: {cause}. {advice}") from error

    def find(self, filename: str) -> str | None:
        """The local path of a file, downloaded if need be."""
        with self.reading(filename):
            return cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub_kwargs)

    def lacks(self, wanted: str) -> CheckpointError:
        """The error for a missing file, with advice drawn from the files that are there."""
        if self.find("adapter_config.json"):
            return CheckpointError(wrong_kind(self.name, wanted, ["adapter_config.json"]))
        if self.hub_status.fault:
            return CheckpointError(self.hub_status.fault)
        folder = Path(self.name)
        files = [str(path.relative_to(folder)) for pattern in ("*", "*/config.json") for path in folder.glob(pattern)]
        with suppress(Exception):  # the list only makes the advice better
            if not folder.is_dir():
                files = list_repo_files(self.name, revision=self.revision)
        return CheckpointError(wrong_kind(self.name, wanted, files))

    @cached_property
    def hub_status(self) -> hub.HubStatus:
        """Whether the hub can serve this model. It is not asked about a local folder."""
        if os.path.exists(self.name):
            return hub.HubStatus()
        return hub.ask(self.name, self.revision, self.token, self.cache_dir)

    def config(self) -> PreTrainedConfig:
        """The config as it is saved. A quantization that is not supported raises."""
        config = self.unchecked_config()
        format_of(config)
        return config

    def unchecked_config(self) -> PreTrainedConfig:
        """The config, by the checkpoint's own class if that is trusted and works, and otherwise by Transformers'."""
        saved = self._saved_config()
        model_type = saved.get("model_type") or ""
        with self.reading("config.json"):
            own = own_classes(saved)
        if own and not self.trust_remote_code:
            # Many checkpoints still carry code for a model that Transformers has since taken in.
            allow = "Read it, and then pass trust_remote_code=True, or --trust-remote-code on the command line"
            config = self.transformers_config()
            if not config:
                raise InputError(f"{self.name} needs code of its own to be run. {allow}.")
            warnings.warn(
                f"{self.name} has code of its own, in whose place Transformers' is used. {allow}.", stacklevel=3
            )
            return config
        if "AutoConfig" in own:
            return self._own_config(saved)
        if model_type and model_type not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                f"The config.json of {self.name} has the model_type {model_type!r}, which Transformers "
                f"{transformers.__version__} does not know. Check its spelling, or import the package that adds it."
            )
        with self.reading("config.json", "config.json"):
            is_built_in = model_type in CONFIG_MAPPING_NAMES
            if is_built_in and transformers.CONFIG_MAPPING[model_type].__module__.startswith("vllm"):
                # vLLM has put its own class there, which may read it differently.
                return self._parsed(saved, model_type)
            return self._completed(AutoConfig.from_pretrained(self.name, **self.options), saved)

    def has_own_config(self) -> bool:
        """Whether the checkpoint's remote code has a config class."""
        return "AutoConfig" in own_classes(self._saved_config())

    def transformers_config(self) -> PreTrainedConfig | None:
        """The config for Transformers' classes in place of the checkpoint's own, if it has them."""
        saved = self._saved_config()
        model_type = standing_in(saved)
        if not model_type:
            return None
        with self.reading("config.json", "config.json"):
            return self._parsed({name: value for name, value in saved.items() if name != "auto_map"}, model_type)

    def _saved_config(self) -> dict[str, Any]:
        if not self.find("config.json"):
            raise self.lacks("config.json")
        with self.reading("config.json", "config.json"):
            return dict(PreTrainedConfig.get_config_dict(self.name, **self.hub_kwargs)[0].items())

    def _parsed(self, saved: dict[str, Any], model_type: str) -> PreTrainedConfig:
        """The config, by Transformers' own class for `model_type`."""
        config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
        config = config_class.from_dict(saved | {"model_type": model_type}, name_or_path=self.name)
        return self._completed(config, saved)

    def _own_config(self, saved: dict[str, Any]) -> PreTrainedConfig:
        """The config by the checkpoint's remote code, or by Transformers' class of the same name if that code fails."""
        try:
            with model_code(), compat.configs_in_any_encoding():
                config = AutoConfig.from_pretrained(self.name, code_revision=self.code_revision, **self.options)
        except ModelCodeError as error:
            failure = failure_of(self.name, saved.get("transformers_version"), str(error))
            standard = self.transformers_config()
            if not standard:
                raise CheckpointError(f"{failure} Transformers has no class of its name to use instead.") from error
            warnings.warn(f"{failure} Transformers' class is used instead.", stacklevel=4)
            return standard
        return self._completed(config, saved)

    def _completed(self, config: PreTrainedConfig, saved: dict[str, Any]) -> PreTrainedConfig:
        """Check a parsed config, and add its saved RoPE base and the quantization in ModelOpt's own file."""
        self._check_sizes_are_read(config, saved)
        keep_saved_theta(config, saved)
        if not quantization_settings(config) and (file := self.find("hf_quant_config.json")):
            with self.reading("hf_quant_config.json", "hf_quant_config.json"):
                config.quantization_config = json.loads(Path(file).read_bytes())
        return config

    def _check_sizes_are_read(self, config: PreTrainedConfig, saved: dict[str, Any]) -> None:
        """Raise if sizes in `config.json` would be ignored.

        A multimodal config that finds no `text_config` takes the defaults, whatever its top level says.
        """
        text = vars(config).get("text_config")
        if "text_config" in saved or text is None:
            return
        for name in _SIZES:
            if name in saved and vars(text).get(name, saved[name]) != saved[name]:
                raise CheckpointError(
                    f"The config.json of {self.name} has {name}={saved[name]} at its top level, but Transformers' "
                    f"{type(config).__name__} reads that only from a text_config, and would take {vars(text)[name]}. "
                    "Move the language model's settings there."
                )

    def generation_config(self, config: PreTrainedConfig) -> GenerationConfig:
        """The checkpoint's default generation settings.

        Older checkpoints keep them in `config.json`. They are not validated here, since not all will be used.
        """
        file = self.find("generation_config.json")
        with self.reading("the generation config", "generation_config.json"):
            settings = GenerationConfig() if file else GenerationConfig.from_model_config(config)
            saved = json.loads(Path(file or str(self.find("config.json"))).read_bytes())
            vars(settings).update({name: saved[name] for name in vars(settings).keys() & saved.keys()})
            return settings

    def tokenizer(self, config: PreTrainedConfig | None = None) -> PreTrainedTokenizerBase | None:
        """The tokenizer, or None if the checkpoint has no usable one."""
        if not any(map(self.find, _TOKENIZER_FILES)):
            return None
        with self.reading("the tokenizer", "*token*", "vocab.*", "merges.txt", "*.model"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, config=config, **self.options)
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) > 1:
            return tokenizer
        warnings.warn(f"The tokenizer of {self.name} has no vocabulary. Is tokenizer.json missing?", stacklevel=3)
        return None

    def has_image_processor(self, config: PreTrainedConfig) -> bool:
        """Whether it is a vision-language model that has the files to preprocess an image."""
        known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
        return known and any(map(self.find, ("processor_config.json", "preprocessor_config.json")))

    def processor(self, **settings: Any) -> transformers.ProcessorMixin:
        with self.reading("the processor", "*processor_config.json"):
            return transformers.AutoProcessor.from_pretrained(self.name, **settings | self.options)

    @property
    def hub_kwargs(self) -> dict[str, Any]:
        """The keyword arguments by which Transformers finds a file."""
        given = {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}
        return given | {"local_files_only": self.hub_status.cache_only}

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_pretrained`."""
        return self.hub_kwargs | {"trust_remote_code": self.trust_remote_code}


def takes_videos(config: PreTrainedConfig) -> bool:
    """Whether the model's vision tower encodes a video as it would an image for each step in time."""
    return config.model_type in _VIDEO_MODELS


def context_length(config: PreTrainedConfig, wanted: int | None) -> int:
    """The `max_model_len` in force: `wanted` if the model has that many positions, and by default the config's."""
    text = config.get_text_config(decoder=True)
    lengths = (getattr(text, name, None) or 0 for name in _LENGTH_NAMES)
    stated = next((length for length in lengths if length > 0), None)
    stated = stated and stated - skipped_positions(text)
    rope = getattr(text, "rope_parameters", None) or {}
    limit = stated
    if stated and rope.get("rope_type") in _SCALED_ROPE_TYPES:
        unscaled = rope.get("original_max_position_embeddings", stated)
        limit = max(stated, int(unscaled * (rope.get("factor") or 1)))
    if limit and wanted and wanted > limit:
        raise InputError(f"max_model_len is {wanted}, but the model has only {limit} positions.")
    return int(wanted or stated or _LENGTH_IF_UNSTATED)
