"""The files of the weight cache: damage, limits, hostile folders, and several writers."""

import errno
import os
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from braze import settings
from braze.errors import BrazeWarning, StateError
from braze.runtime import mapping, weight_cache
from braze.runtime.cache import KernelCache
from braze.runtime.weight_cache import WeightCache

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "_BLOCK", 8192)
    return WeightCache(tmp_path / "cache", 1 << 20)


def tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(256, (7, 4099), generator=generator, dtype=torch.uint8)
    return [data, torch.empty(0, 5), torch.randn(3, generator=generator).bfloat16()]


def put(cache, key="a", seed=0):
    return cache.put(key, "origin", key, {"seed": seed}, tensors(seed))


def is_whole(entry):
    contents, found = entry
    return all(map(torch.equal, found, tensors(contents["seed"]))) and len(found) == 3


def names(cache):
    return [entry.name for entry in cache.entries()]


def test_an_entry_is_found_under_its_own_key_and_origin_only(cache):
    assert put(cache)
    assert is_whole(cache.get("a", "origin"))
    assert cache.get("a", "another") is cache.get("b", "origin") is None
    shutil.copy(cache._path("a"), cache._path("b"))
    assert cache.get("b", "origin") is None


def test_an_altered_or_truncated_entry_is_never_used(cache):
    put(cache)
    path = cache._path("a")
    sound = path.read_bytes()
    for place in [*range(0, len(sound), 997), *range(len(sound) - 45, len(sound))]:
        for damaged in (
            sound[:place],
            sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :],
            sound[:place] + sound[place + 1 :],
        ):
            path.write_bytes(damaged)
            assert cache.get("a", "origin") is None, place


def test_the_least_recently_used_entry_goes(cache):
    cache.max_bytes = 120_000
    for age, key in enumerate("cba"):
        put(cache, key)
        os.utime(cache._path(key), (0, 1000 - age))
    cache.get("a", "origin")
    put(cache, "d")
    assert names(cache) == ["a", "c", "d"]
    assert sum(entry.nbytes for entry in cache.entries()) <= cache.max_bytes


@posix
def test_a_mapped_entry_outlives_replacement_and_eviction(cache):
    put(cache)
    entry = cache.get("a", "origin")
    put(cache, seed=1)
    assert cache.clear() == 1
    assert is_whole(entry)


def test_mapped_entries_are_counted_while_they_are_in_use(cache):
    put(cache)
    before = set(mapping._mappings)
    entry = cache.get("a", "origin")
    assert mapping.mapped_bytes() - sum(map(len, before)) == cache._path("a").stat().st_size
    del entry
    assert mapping.mapped_bytes() == sum(map(len, before))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has huge pages to prefer")
@pytest.mark.parametrize(("free", "is_copied"), [(1 << 20, True), (1 << 16, False)])
def test_small_pages_are_copied_if_memory_is_plentiful(cache, monkeypatch, free, is_copied):
    (cache.folder.parent / "enabled").write_text("always [madvise] never")
    monkeypatch.setattr("braze.system.memory._HUGE_PAGE_POLICY", cache.folder.parent / "enabled")
    monkeypatch.setattr(mapping, "_PIECE", 16384)
    monkeypatch.setattr(mapping, "free_memory", lambda: free)
    put(cache)  # It is too small to have a huge page.
    entry = cache.get("a", "origin")
    assert is_whole(entry)
    assert (str(cache._path("a")) not in Path("/proc/self/maps").read_text()) == is_copied


def test_a_model_over_the_limit_evicts_nothing(cache):
    put(cache)
    with pytest.warns(BrazeWarning, match="BRAZE_WEIGHT_CACHE_SIZE"):
        assert not cache.put("b", "origin", "b", None, [torch.zeros(1 << 19)])
    assert names(cache) == ["a"]


def test_the_default_limit_leaves_half_of_the_disks_room(cache, monkeypatch):
    usage, cache.max_bytes = shutil.disk_usage(cache.folder.parent), None
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=60_000))
    with pytest.warns(BrazeWarning, match="may take"):
        assert not put(cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=80_000))
    assert put(cache)


def test_the_setting_gives_the_limit():
    with settings.override(weight_cache_size="2MiB"):
        assert weight_cache.weight_cache().max_bytes == 2 << 20


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_cannot_be_written_warns_once_and_keeps_nothing(cache, monkeypatch, code):
    def write(file, *_):
        file.write(b"some")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(weight_cache, "_write", write)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert not put(cache, "a")
        assert not put(cache, "b")
    assert [os.strerror(code) in str(each.message) for each in seen] == [True]
    assert not list(cache.folder.iterdir())


@posix
def test_what_others_can_write_to_is_refused(cache):
    put(cache)
    cache._path("a").chmod(0o666)
    assert cache.get("a", "origin") is None
    put(cache)
    cache.folder.chmod(0o777)
    with pytest.warns(BrazeWarning, match="another user"):
        assert cache.get("a", "origin") is None
    assert not put(cache, "b")
    with pytest.raises(StateError, match="weight cache"):
        cache.clear()


@posix
def test_a_reader_among_writers_sees_whole_entries(cache):
    def write_and_read(seed):
        own = WeightCache(cache.folder, cache.max_bytes)
        return put(own, seed=seed) and is_whole(own.get("a", "origin"))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(24)))
    assert len(list(cache.folder.iterdir())) == 1


def test_weights_and_kernels_share_a_folder_but_not_a_limit(cache):
    put(cache)
    kernels = KernelCache(cache.folder, 1000)
    kernels.put("a", b"code")
    assert kernels.clear() == 1
    assert names(cache) == ["a"]
