"""The prefill server's role: it holds a prompt's pages under a ticket, until they are claimed or it expires."""

import math
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from .channel import ClaimServer
from .messages import (
    Claim,
    Grant,
    Identity,
    Position,
    Shipment,
    Ticket,
    TransferOrders,
    TransferReport,
    first_sample_of,
    prompt_digest,
)
from .pages import ServerPages
from .settings import TransferSettings


@dataclass
class _HeldPrompt:
    """The blocks of a prompt's first `length` tokens. It expires only once its ticket has been issued."""

    request_id: str
    blocks: dict[Position, KVCacheBlock]
    length: int
    prompt: str
    identity: Identity | None = None
    claimant: str | None = None
    expiry: float = math.inf

    @property
    def is_issued(self) -> bool:
        return 0 < self.expiry < math.inf


class Producer:
    """Issues tickets. Claims are answered in other threads, and only the scheduler's thread touches its blocks."""

    def __init__(self, pages: ServerPages, settings: TransferSettings, port: int) -> None:
        self._pages = pages
        self._settings = settings
        self._requests: dict[str, Request] = {}  # that want a ticket, and have not ended
        self._secrets: dict[str, str] = {}  # by request
        self._lock = threading.Lock()
        self._held: dict[str, _HeldPrompt] = {}  # by secret
        self._granted: list[Shipment] = []
        self._staged: dict[str, tuple[int, float]] = {}  # by claimant: bytes on their way, and when they lapse
        self.server = ClaimServer(settings.kv_ip, port, self._answer)

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self._granted)

    def add(self, request: Request) -> None:
        """Take a request that wants a ticket. A consumer computes the last token itself, to sample from it.

        A recurrent state cannot go back by a token, so there the prompt is cut short, as vLLM's own connectors do.
        """
        if request.skip_reading_external_kv or request.resumable or request.num_prompt_tokens < 2:
            return
        if first_sample_of(request):
            return
        if self._pages.is_recurrent:
            ends = (each.mm_position.offset + each.mm_position.length for each in request.mm_features or ())
            if request.num_prompt_tokens in ends:
                return
            _drop_last_token(request)
        self._requests[request.request_id] = request

    def order(self, schedule: SchedulerOutput, orders: TransferOrders) -> None:
        """Hold the prompts that this step completes, send what has been granted, and release what has expired."""
        with self._lock:
            orders.send = self._granted
            self._granted = []
            now = time.monotonic()
            for secret in [secret for secret, held in self._held.items() if held.expiry <= now]:
                self._pages.release(self._held.pop(secret).blocks)  # the workers read them before any later step
        for name in self._requests.keys() & schedule.num_scheduled_tokens.keys():
            request = self._requests[name]
            if self._pages.is_recurrent and name in schedule.scheduled_spec_decode_tokens:
                continue  # vLLM has padded its last token with drafts, and its slot gets the state after those
            if 0 < request.num_prompt_tokens - request.num_computed_tokens <= schedule.num_scheduled_tokens[name]:
                orders.identify[self._hold(request)] = request.lora_request

    def hear(self, report: TransferReport) -> None:
        """Record the identities that the workers report for the held prompts."""
        for secret in report.identities.keys() & self._held.keys():
            self._held[secret].identity = report.identities[secret]

    def finish(self, request: Request) -> dict[str, Any] | None:
        """The ticket of a request that has ended, as `kv_transfer_params`, if it has earned one."""
        self._requests.pop(request.request_id, None)
        secret = self._secrets.pop(request.request_id, "")
        if first := first_sample_of(request):  # vLLM reports the ticket of whichever sample ends last
            issued = (secret for secret, held in self._held.items() if held.request_id == first and held.is_issued)
            return next(map(self._ticket, issued), None)
        if not (held := self._held.get(secret)):
            return None
        is_complete = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        has_moved_on = self._pages.is_recurrent and request.num_computed_tokens != held.length
        if not is_complete or has_moved_on:
            held.expiry = 0
            return None
        held.expiry = time.monotonic() + self._settings.ticket_timeout
        return self._ticket(secret)

    def void_tickets(self) -> None:
        """Release every prompt. What has been granted is still sent, ahead of the next step."""
        with self._lock:
            while self._held:
                self._pages.release(self._held.popitem()[1].blocks)

    def _ticket(self, secret: str) -> dict[str, Any]:
        ticket = Ticket(self._settings.kv_ip, self.server.server_address[1], secret, self._held[secret].length)
        return {"do_remote_prefill": True, "do_remote_decode": False, **msgspec.structs.asdict(ticket)}

    def _hold(self, request: Request) -> str:
        """Hold its blocks now, while a sliding window still has them, and return their secret."""
        length = request.num_prompt_tokens - (not self._pages.is_recurrent)
        blocks = self._pages.blocks(request.request_id, 0, length)
        self._pages.hold(blocks)
        if earlier := self._held.get(self._secrets.get(request.request_id, "")):  # it has been preempted since
            earlier.expiry = 0
        secret = secrets.token_hex(16)
        self._secrets[request.request_id] = secret
        with self._lock:
            self._held[secret] = _HeldPrompt(request.request_id, blocks, length, prompt_digest(request, length))
        return secret

    def _answer(self, claim: Claim) -> Grant:
        """Grant as many of a claim's pages as there is staging memory for, or refuse it."""
        with self._lock:
            now = time.monotonic()
            self._staged = {key: each for key, each in self._staged.items() if key != claim.claimant and each[1] > now}
            held = self._held.get(claim.secret)
            if not held or held.expiry <= now or held.claimant not in (None, claim.claimant):
                return Grant(refusal="the ticket is unknown, has expired or has been used")
            if claim.positions and claim.prompt != held.prompt:  # the right request may still come
                return Grant(refusal="the ticket is for another prompt")
            held.expiry = 0
            if refusal := _refusal(held, claim):
                return Grant(refusal=refusal)
            room = self._pages.staging_bytes - sum(size for size, _ in self._staged.values())
            part = claim.positions[: self._pages.count_within(claim.positions[: claim.most_pages], room)]
            lapse = now + self._settings.ticket_timeout
            self._staged[claim.claimant] = self._pages.bytes_of(part), lapse
            if len(part) < len(claim.positions):
                held.claimant = claim.claimant
                held.expiry = lapse
            return self._grant(held, part)

    def _grant(self, held: _HeldPrompt, positions: list[Position]) -> Grant:
        """Queue these pages to be sent. A group's pages leave from the devices in turn."""
        addresses = []
        seen = Counter[int]()
        for group, _ in positions:
            addresses.append(self._pages.addresses[seen[group] % len(self._pages.addresses)])
            seen[group] += 1
        grant = Grant(addresses, secrets.randbits(62))
        self._granted.append(Shipment(grant, [(position[0], held.blocks[position].block_id) for position in positions]))
        return grant


def _refusal(held: _HeldPrompt, claim: Claim) -> str | None:
    """Why a claim with the right ticket gets no pages, if it does not."""
    if not claim.positions:
        return "the ticket has been given back"
    assert held.identity is not None
    differences = [
        f"{name} ({own} on the producer, {claim.identity.get(name)} on the consumer)"
        for name, own in held.identity.items()
        if claim.identity.get(name) != own
    ]
    if differences:
        return f"the two servers differ in {' and '.join(differences)}"
    if not held.blocks.keys() >= set(claim.positions):
        return "the producer does not have all the pages that are needed"
    return None


def _drop_last_token(request: Request) -> None:
    assert request.prompt_token_ids
    request.prompt_token_ids = request.prompt_token_ids[:-1]  # the samples of one prompt may share the list
    del request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    request.max_tokens = 1
