"""`BridgeConnector`'s settings, which are in `--kv-transfer-config`."""

from ipaddress import ip_address, ip_network
from typing import TYPE_CHECKING

import msgspec

from ...errors import InputError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CONNECTOR = "BridgeConnector"
CONNECTOR_MODULE = f"{__package__}.connector"
_MOST_SECONDS = 86_400


class TransferSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The entries of `kv_connector_extra_config`.

    Attributes:
        kv_ip: The address to listen on.
        allowed_hosts: The addresses or networks of the producers. By default, `kv_ip`.
        ticket_timeout: The seconds for which a producer holds pages that nobody claims.
        transfer_timeout: The seconds that a consumer waits for a producer's answer, and then for its pages.
    """

    kv_ip: str = "127.0.0.1"
    allowed_hosts: tuple[str, ...] | None = None
    ticket_timeout: float = 300
    transfer_timeout: float = 15

    def __post_init__(self) -> None:
        if ip_address(self.kv_ip).is_unspecified:
            raise ValueError(f"kv_ip goes into each ticket, so it must be this host's address, and not {self.kv_ip}")
        for network in self.allowed_hosts or ():
            ip_network(network)
        for name in "ticket_timeout", "transfer_timeout":
            if not 0 < getattr(self, name) <= _MOST_SECONDS:  # NaN fails this too
                raise ValueError(f"{name} must be a number of seconds above 0, and at most {_MOST_SECONDS}")

    @staticmethod
    def of(config: "VllmConfig") -> "TransferSettings":
        assert config.kv_transfer_config
        try:
            return msgspec.convert(config.kv_transfer_config.kv_connector_extra_config, TransferSettings)
        except msgspec.ValidationError as error:
            raise InputError(f"--kv-transfer-config is not valid for {CONNECTOR}: {error}.") from error

    def allows(self, host: str) -> bool:
        """Whether a consumer may connect to `host`. A name is never looked up."""
        try:
            address = ip_address(host)
        except ValueError:
            return False
        networks = (self.kv_ip,) if self.allowed_hosts is None else self.allowed_hosts
        return any(address in ip_network(network) for network in networks)


def is_disaggregated(config: "VllmConfig") -> bool:
    """Whether the config asks for `BridgeConnector`."""
    return bool(config.kv_transfer_config and config.kv_transfer_config.kv_connector == CONNECTOR)
