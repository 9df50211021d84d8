"""What passes between a producer and a consumer, as JSON, and between each one's scheduler and its workers."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

CLAIM_PATH = "/claim"
_LATER_SAMPLE = re.compile(r"^[1-9]\d*_")  # how vLLM's ids begin for all but the first of a prompt's `n` samples

type Identity = dict[str, str]  # all that a KV cache's contents depend on beside the prompt, by name
type Position = tuple[int, int]  # a cache group, and a page's index in a sequence. A recurrent state's is 0.
type PageId = tuple[int, int]  # a cache group, and a page or a state slot


class Ticket(msgspec.Struct, frozen=True):
    """The `kv_transfer_params` that lead a consumer to a prompt's pages. `remote_request_id` is their secret."""

    remote_host: Annotated[str, msgspec.Meta(max_length=64)]
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)]
    remote_request_id: Annotated[str, msgspec.Meta(max_length=64)]
    remote_num_tokens: Annotated[int, msgspec.Meta(ge=1)]

    @property
    def producer(self) -> tuple[str, int]:
        return self.remote_host, self.remote_port


class Claim(msgspec.Struct):
    """A consumer's request for all the `positions` that it still lacks, of which it has room for `most_pages` now.

    It also says that the pages last granted have arrived. One with no positions gives the ticket back. `claimant` tells
    one use of a ticket from another.
    """

    secret: str
    claimant: str
    prompt: str = ""
    identity: Identity = {}
    positions: list[Position] = []
    most_pages: int = 0


class Grant(msgspec.Struct):
    """A producer's answer: the transfer server that has each of a claim's first pages, or else a `refusal`.

    The transfers are numbered from `first_uuid`.
    """

    addresses: list[tuple[str, int]] = []
    first_uuid: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    refusal: str | None = None


class Shipment(NamedTuple):
    """A grant, with the pages on one side that it is for."""

    grant: Grant
    pages: list[PageId]


@dataclass
class WorkerLayout(KVConnectorHandshakeMetadata):
    """A worker's transfer server, the indices of its devices in the mesh, and the bytes of a page of each group."""

    address: tuple[str, int]
    devices: list[int]
    page_bytes: list[int]


@dataclass
class TransferOrders(KVConnectorMetadata):
    """What every worker is to do ahead of one step.

    Attributes:
        identify: Under a key of the scheduler's, the adapter, if any, with which it wants the worker's identity.
        send: Pages to offer.
        pull: By key, pages to fetch. They are not yet written to the cache.
        settle: For the keys of pulls that every worker has reported, whether to write their pages or to drop them.
    """

    identify: dict[str, LoRARequest | None] = field(default_factory=dict)
    send: list[Shipment] = field(default_factory=list)
    pull: dict[str, Shipment] = field(default_factory=dict)
    settle: dict[str, bool] = field(default_factory=dict)


@dataclass
class TransferReport(KVConnectorWorkerMetadata):
    """The workers' answers. `pulled` has a key and any error, once for each worker whose share of a pull has ended."""

    identities: dict[str, Identity] = field(default_factory=dict)
    pulled: list[tuple[str, str | None]] = field(default_factory=list)

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "TransferReport":
        assert isinstance(other, TransferReport)
        return TransferReport(self.identities | other.identities, self.pulled + other.pulled)


def first_sample_of(request: Request) -> str | None:
    """The id of the first of a prompt's samples, if the request is a later one. They share that one's ticket."""
    first, count = _LATER_SAMPLE.subn("0_", request.request_id)
    return first if count else None


def prompt_digest(request: Request, length: int) -> str:
    """A hash of a request's first tokens, with their images and its cache salt."""
    images = [(each.identifier, each.mm_position.offset) for each in request.mm_features or ()]
    return hashlib.sha256(repr((request.all_token_ids[:length], images, request.cache_salt)).encode()).hexdigest()
