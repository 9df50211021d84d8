"""The small files of a model, in a folder or on the hub."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ..errors import BridgeError, CheckpointError

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """The libraries raise errors of many types, and few say which model they were reading."""
        try:
            yield
        except BridgeError:
            raise
        except Exception as error:
            raise CheckpointError(f"Cannot read {what} of {self.name}: {error}") from error

    def find(self, filename: str) -> str | None:
        """The local path of a file, downloaded if need be."""
        with self.reading(filename):
            return cached_file(self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False)

    def config(self) -> PreTrainedConfig:
        if Path(self.name).is_dir():
            if not self.find("config.json"):
                raise CheckpointError(f"The folder {self.name} holds no config.json.")
        elif self.name.startswith(("/", ".")) or Path(self.name).exists():
            raise CheckpointError(f"There is no model folder at {self.name}.")
        with self.reading("the config"):
            return AutoConfig.from_pretrained(self.name, **self._options)

    def generation_config(self, config: PreTrainedConfig) -> GenerationConfig:
        """Older checkpoints keep it in `config.json`. It is not validated here, since not all of it will be used."""
        own = self.find("generation_config.json")
        with self.reading("the generation config"):
            settings = GenerationConfig() if own else GenerationConfig.from_model_config(config)
            saved = json.loads(Path(own or str(self.find("config.json"))).read_bytes())
            vars(settings).update({name: saved[name] for name in vars(settings).keys() & saved.keys()})
            return settings

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if not any(map(self.find, _TOKENIZER_FILES)):
            return None
        with self.reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._options)
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) > 1:
            return tokenizer
        warnings.warn(f"The tokenizer of {self.name} has no vocabulary. Is tokenizer.json missing?", stacklevel=3)
        return None

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
