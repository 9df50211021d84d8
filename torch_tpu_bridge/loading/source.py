"""The small files of a model, in a folder or on the hub."""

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
        with self.reading("the generation config"):
            if self.find("generation_config.json"):
                return GenerationConfig.from_pretrained(self.name, revision=self.revision or "main")
            return GenerationConfig.from_model_config(config)

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Given none of its files, Transformers would make a tokenizer with an empty vocabulary."""
        if not any(map(self.find, _TOKENIZER_FILES)):
            return None
        with self.reading("the tokenizer"):
            return AutoTokenizer.from_pretrained(self.name, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
