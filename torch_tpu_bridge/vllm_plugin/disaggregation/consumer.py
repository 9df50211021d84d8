"""The decode server's role: it claims a ticket's pages, a part at a time, and has the workers fetch them."""

import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec
from vllm.v1.request import Request

from .channel import send_claim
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

_CLAIMS_AT_ONCE = 64


@dataclass
class _Transfer:
    """One request's transfer. A part of it is claimed, then pulled, and then written, and the next part follows.

    Attributes:
        missing: The page or state slot for each position that has not been written.
        staged: The bytes that the part under way may take.
        part: That part's positions, once they are granted.
        reports: The error, or None, of each worker whose share of that part has ended.
    """

    request_id: str
    ticket: Ticket
    prompt: str
    missing: dict[Position, int]
    identity: Identity | None = None
    staged: int = 0
    claim: Future[Grant] | None = None
    part: list[Position] = field(default_factory=list)
    reports: list[str | None] = field(default_factory=list)
    is_cancelled: bool = False


class Consumer:
    """Fetches the pages that tickets name. Nothing here waits, and every host writes a part in the same step.

    `ended` has the requests whose transfers are over, and `errors` says why any request cannot have its pages.
    """

    def __init__(self, pages: ServerPages, settings: TransferSettings) -> None:
        self._pages = pages
        self._settings = settings
        self._tickets: dict[str, Ticket] = {}  # of the requests that have no blocks yet
        self._samples: dict[str, Ticket] = {}  # of those that wait for another sample to fetch their prompt
        self._transfers: dict[str, _Transfer] = {}  # by claimant
        self._new: dict[str, Request] = {}  # by claimant
        self._threads = ThreadPoolExecutor(_CLAIMS_AT_ONCE, "kv-claim")
        self.ended: set[str] = set()
        self.errors: dict[str, str] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers or self.ended or self.errors)

    def add(self, request: Request) -> None:
        """Take a request that comes with a ticket."""
        try:
            ticket = msgspec.convert(request.kv_transfer_params, Ticket, strict=False)
        except msgspec.ValidationError as error:
            self.errors[request.request_id] = f"kv_transfer_params is not a ticket of this connector's ({error})"
            return
        if not self._settings.allows(ticket.remote_host):
            self.errors[request.request_id] = f"the producer {ticket.remote_host!r} is not among allowed_hosts"
        elif first_sample_of(request):
            self._samples[request.request_id] = ticket
        else:
            self._tickets[request.request_id] = ticket

    def tokens_to_load(self, request: Request, computed: int) -> int | None:
        """How many tokens a request can be sent after those that it has. None means that it must wait."""
        if shared := self._samples.get(request.request_id):
            under_way = (*self._tickets.values(), *(transfer.ticket for transfer in self._transfers.values()))
            return None if shared in under_way or self.ended else 0
        if not (ticket := self._tickets.get(request.request_id)):
            return 0
        if ticket.remote_num_tokens >= request.num_prompt_tokens:
            del self._tickets[request.request_id]
            self.errors[request.request_id] = "the ticket is for another prompt"
            return None
        return max(ticket.remote_num_tokens - computed, 0)

    def start(self, request: Request, count: int) -> None:
        """Begin a request's transfer, now that it has blocks for the `count` tokens that are to be loaded."""
        self._samples.pop(request.request_id, None)
        if not (ticket := self._tickets.pop(request.request_id, None)):
            return
        if not count:
            self._give_back(ticket, "")
            return
        end = ticket.remote_num_tokens
        blocks = self._pages.blocks(request.request_id, end - count, end)
        missing = {position: block.block_id for position, block in blocks.items()}
        claimant = secrets.token_hex(16)
        self._transfers[claimant] = _Transfer(request.request_id, ticket, prompt_digest(request, end), missing)
        self._new[claimant] = request

    def finish(self, request: Request) -> None:
        """Forget a request that has ended. A part on its way is still fetched, so that the producer can free it."""
        self._samples.pop(request.request_id, None)
        if ticket := self._tickets.pop(request.request_id, None):
            self._give_back(ticket, "")
        for transfer in self._transfers.values():
            transfer.is_cancelled |= transfer.request_id == request.request_id

    def cancel_all(self) -> set[str]:
        """Write no more of any transfer, and report none. Return their requests."""
        requests = self.ended | {transfer.request_id for transfer in self._transfers.values() if transfer.request_id}
        self.ended = set()
        for transfer in self._transfers.values():
            transfer.is_cancelled = True
            transfer.request_id = ""
        return requests

    def hear(self, report: TransferReport) -> None:
        """Record the workers' report: their identities, and the pulls that have ended."""
        for claimant in report.identities.keys() & self._transfers.keys():
            self._transfers[claimant].identity = report.identities[claimant]
        for claimant, error in report.pulled:
            self._transfers[claimant].reports.append(error)

    def order(self, orders: TransferOrders) -> None:
        """Take each transfer as far as it can go now."""
        orders.identify |= {claimant: request.lora_request for claimant, request in self._new.items()}
        self._new = {}
        room = self._pages.staging_bytes - sum(transfer.staged for transfer in self._transfers.values())
        for claimant, transfer in list(self._transfers.items()):
            room += transfer.staged
            if error := self._advance(claimant, transfer, orders):
                self._end(claimant, error)
            elif not transfer.staged and (transfer.is_cancelled or not transfer.missing):
                self._end(claimant, None)
            elif not transfer.staged and transfer.identity is not None and room > 0:
                self._claim(claimant, transfer, room)
            room -= transfer.staged

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _advance(self, claimant: str, transfer: _Transfer, orders: TransferOrders) -> str | None:
        """Order the part under way to be pulled or written, if it can be. Return why it has failed, if it has."""
        if transfer.claim and transfer.claim.done():
            grant = transfer.claim.result()
            transfer.claim = None
            if grant.refusal:
                return grant.refusal
            for host in {host for host, _ in grant.addresses}:
                if not self._settings.allows(host):
                    return f"the producer's host {host!r} is not among allowed_hosts"
            transfer.part = list(transfer.missing)[: len(grant.addresses)]
            orders.pull[claimant] = Shipment(grant, [(at[0], transfer.missing[at]) for at in transfer.part])
        elif len(transfer.reports) == self._pages.workers:
            error = next(filter(None, transfer.reports), None)
            orders.settle[claimant] = not (error or transfer.is_cancelled)
            for position in transfer.part:
                del transfer.missing[position]
            transfer.reports = []
            transfer.staged = 0
            return error
        return None

    def _claim(self, claimant: str, transfer: _Transfer, room: int) -> None:
        """Ask the producer, in another thread, for as many of the missing pages as fit in `room` bytes."""
        assert transfer.identity is not None
        positions = list(transfer.missing)
        count = self._pages.count_within(positions, room)
        transfer.staged = self._pages.bytes_of(positions[:count])
        ticket = transfer.ticket
        claim = Claim(ticket.remote_request_id, claimant, transfer.prompt, transfer.identity, positions, count)
        transfer.claim = self._threads.submit(send_claim, ticket.producer, claim, self._settings.transfer_timeout)

    def _end(self, claimant: str, error: str | None) -> None:
        transfer = self._transfers.pop(claimant)
        transfer.staged = 0
        if transfer.part or not error:  # after a refusal the ticket may be another's
            self._give_back(transfer.ticket, claimant)
        if transfer.request_id:
            self.ended.add(transfer.request_id)
        if error and not transfer.is_cancelled:
            self.errors[transfer.request_id] = error

    def _give_back(self, ticket: Ticket, claimant: str) -> None:
        """Tell the producer that it may free the ticket's pages."""
        claim = Claim(ticket.remote_request_id, claimant)
        self._threads.submit(send_claim, ticket.producer, claim, self._settings.transfer_timeout)
