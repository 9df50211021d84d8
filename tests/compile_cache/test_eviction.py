"""The compile cache's limit, and its drafts. Each `DiskCache.at` stands for a run."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import torch_tpu_bridge as ttb
from torch_tpu_bridge.compile_cache.eviction import CacheWarning, max_bytes
from torch_tpu_bridge.compile_cache.store import DiskCache

pytestmark = pytest.mark.filterwarnings("error")
VALUE = bytes(950)  # an entry of just under 1,000 bytes
OPTION = "jax_compilation_cache_max_size"


@pytest.fixture(autouse=True)
def room_for_three():
    before = jax.config.values[OPTION]
    jax.config.update(OPTION, 3000)
    yield
    jax.config.update(OPTION, before)


def age(paths, seconds):
    for path in paths:
        then = path.lstat().st_mtime - seconds
        os.utime(path, (then, then), follow_symlinks=False)


def fill(folder, names):
    """Write each in a run of its own, a minute after the last."""
    for name in names:
        DiskCache.at(folder).within(name).write(VALUE)
        age(folder.iterdir(), 60)


def kept(folder):
    return "".join(name for name in "abcdef" if DiskCache.at(folder).within(name).read())


def test_the_least_recently_used_go_first_and_a_read_is_a_use(tmp_path):
    fill(tmp_path, "abc")
    assert DiskCache.at(tmp_path).within("a").read() == VALUE
    fill(tmp_path, "de")
    assert kept(tmp_path) == "ade"


def test_a_run_keeps_what_it_has_used_and_warns_that_it_is_too_much(tmp_path):
    fill(tmp_path, "ab")
    run = DiskCache.at(tmp_path)
    run.within("a").read()
    age(tmp_path.iterdir(), 60)
    run.within("c").write(VALUE)
    run.within("d").write(VALUE)
    with pytest.warns(CacheWarning, match="less than this run's own.*JAX_COMPILATION_CACHE_MAX_SIZE"):
        run.within("e").write(VALUE)
    assert kept(tmp_path) == "acde"


def test_a_run_that_needs_what_it_has_evicted_says_so(tmp_path):
    fill(tmp_path, "abc")
    run = DiskCache.at(tmp_path)
    run.within("d").write(VALUE)
    assert run.within("f").read() is None
    with pytest.warns(CacheWarning, match="has evicted an entry"):
        assert run.within("a").read() is None


def test_a_users_files_are_neither_counted_nor_removed(tmp_path):
    theirs = [tmp_path / name for name in ("notes.ttb", "0" * 64, "." + "0" * 32, "1" * 64 + ".ttb.bak", "jit_f-cache")]
    for path in theirs:
        path.write_bytes(bytes(5000))
    theirs += tmp_path / f"{'2' * 64}.ttb", tmp_path / f"{'3' * 64}.ttb"
    theirs[-1].symlink_to(theirs[0])
    theirs[-2].mkdir()
    age(theirs, 10**6)
    fill(tmp_path, "abcd")
    assert kept(tmp_path) == "bcd"
    assert all(path.exists() for path in theirs)


def test_our_own_folder_also_loses_the_files_of_earlier_releases(tmp_path):
    (folder := tmp_path / "torch-tpu-bridge").mkdir()
    for name in "0" * 64, "." + "0" * 32, "notes":
        (folder / name).write_bytes(bytes(5000))
    age(folder.iterdir(), 10**6)
    fill(folder, "a")
    assert [path.name for path in folder.iterdir() if path.suffix != ".ttb"] == ["notes"]


def test_a_killed_writers_draft_is_cleared_once_it_cannot_be_a_living_ones(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_: None)
        DiskCache.at(tmp_path).write(bytes(5000))
    (draft,) = tmp_path.iterdir()
    fill(tmp_path, "abcd")
    assert draft.exists()
    age([draft], 3600)
    assert kept(tmp_path) == "bcd"
    assert not draft.exists()


def test_a_read_only_folder_is_read_in_silence(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    fill(tmp_path, "abc")
    (draft := tmp_path / f".{'0' * 32}.ttb").touch()
    age([draft], time.time() / 2)
    jax.config.update(OPTION, 1500)
    for owner, name in (os, "utime"), (os, "unlink"), (Path, "write_bytes"):  # permissions would not stop root
        monkeypatch.setattr(owner, name, refuse)
    assert kept(tmp_path) == "abc"
    with pytest.warns(CacheWarning, match="Nothing is kept.*Read-only"):
        DiskCache.at(tmp_path).within("d").write(VALUE)
    assert kept(tmp_path) == "abc"


def test_runs_that_evict_each_others_entries_all_get_their_values(tmp_path):
    def run(number):
        return DiskCache.at(tmp_path).within(number % 7).remember(lambda: (number % 7, VALUE[:900]))[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(200))) == [number % 7 for number in range(200)]
    fill(tmp_path, "a")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3000


def test_the_limit_is_jaxs_setting(tmp_path, monkeypatch):
    jax.config.update(OPTION, -1)
    monkeypatch.delenv(OPTION.upper(), raising=False)
    assert max_bytes() == 20 * 2**30
    monkeypatch.setenv(OPTION.upper(), "-1")
    fill(tmp_path, "abcdef")
    assert (max_bytes(), kept(tmp_path)) == (float("inf"), "abcdef")
    jax.config.update(OPTION, 0)
    assert DiskCache.at(tmp_path).folder is None
    jax.config.update(OPTION, -2)
    with pytest.raises(ttb.InputError, match="number of bytes"):
        DiskCache.at(tmp_path)
