"""Slices by name. libtpu is pretended, and never loaded."""

from types import SimpleNamespace

import pytest

from torch_tpu_bridge import machine
from torch_tpu_bridge.tools import slices


@pytest.fixture
def environment(monkeypatch):
    """An empty stand-in for the environment of `slices`. The process keeps its own."""
    variables = {}
    monkeypatch.setattr(slices, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(slices, "find_spec", lambda _: True)
    monkeypatch.setattr(slices.topologies, "get_topology_desc", lambda *args, **named: SimpleNamespace(devices=[named]))
    return variables


def test_naming_a_slice_configures_libtpu_and_keeps_what_the_user_set(environment):
    environment["TPU_NAME"] = "mine"
    slices.Slice.named("v5e-8")
    assert environment == slices.ABSENT | {"TPU_NAME": "mine"}


def test_reading_its_devices_writes_nothing_to_the_environment(environment):
    chosen = slices.Slice.named("v5e-8")
    environment.clear()
    assert chosen.devices == [{"chips_per_host_bounds": (2, 4, 1)}]
    assert not environment


def test_a_machine_that_uses_its_tpu_keeps_its_environment(environment, monkeypatch):
    monkeypatch.setattr(machine, "expects_tpu", lambda: True)
    slices.Slice.named("v5e-8")
    assert not environment
