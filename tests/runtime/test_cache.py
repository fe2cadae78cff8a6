"""The kernel cache under damage, crowding, hostile folders and concurrent writers."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from braze import settings
from braze.errors import BrazeWarning, SettingError
from braze.runtime.cache import KernelCache, kernel_cache

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "nested" / "kernels"


def opened(folder, max_bytes=2**20):
    """A cache with nothing in memory, as a new process would see it."""
    return KernelCache(folder, max_bytes)


def entry(folder, key):
    return opened(folder)._path(key)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("payload", [b"", bytes(range(256))], ids=["empty", "bytes"])
def test_an_entry_outlives_its_process_and_is_private(folder, payload):
    key = "../zen3/llvm 22 é\0" * 1000
    assert opened(folder).get(key) is None
    opened(folder).put(key, payload)
    assert opened(folder).get(key) == payload
    assert opened(folder).get(key + "x") is None
    modes = [stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]]
    assert modes == [0o700, 0o600] or sys.platform == "win32"


def test_no_truncated_or_altered_entry_loads_and_it_can_be_replaced(folder):
    cache, path = opened(folder), entry(folder, "key")
    cache.put("key", b"machine code")
    good = path.read_bytes()
    truncated = [good[:length] for length in range(len(good))]
    altered = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(len(good))]
    for damaged in [*truncated, *altered, good + b"\0"]:
        path.write_bytes(damaged)
        assert cache.get("key") is None
    cache.put("key", b"machine code")
    assert opened(folder).get("key") == b"machine code"


def test_an_entry_made_for_another_key_does_not_load(folder):
    opened(folder).put("avx512", b"machine code")
    entry(folder, "avx512").rename(entry(folder, "avx2"))
    assert opened(folder).get("avx2") is None


@posix
@pytest.mark.parametrize("fault", ["group", "world", "owner"])
def test_a_folder_that_others_control_is_neither_read_nor_changed(folder, monkeypatch, fault):
    opened(folder).put("old", b"code")
    mode = {"group": 0o770, "world": 0o1707, "owner": 0o700}[fault]
    folder.chmod(mode)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    cache = opened(folder)
    with pytest.warns(BrazeWarning, match="another user"):
        assert cache.get("old") is None
    cache.put("new", b"more")
    assert cache.get("new") == b"more"
    assert list(folder.iterdir()) == [entry(folder, "old")]
    assert stat.S_IMODE(folder.stat().st_mode) == mode


@posix
def test_an_entry_that_others_can_write_does_not_load(folder):
    opened(folder).put("key", b"code")
    entry(folder, "key").chmod(0o666)
    assert opened(folder).get("key") is None


def test_the_least_recently_used_entries_go_first(folder):
    cache = opened(folder, 3700)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(entry(folder, key), (age, age))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_the_cap_holds_after_every_write(folder):
    cache = opened(folder, 20_000)
    for size in range(0, 3000, 37):
        cache.put(str(size), bytes(size))
        assert bytes_in(folder) <= 20_000
        assert opened(folder).get(str(size)) == bytes(size)


@posix
def test_an_existing_folder_keeps_its_mode_and_its_owners_files(tmp_path):
    tmp_path.chmod(0o755)
    theirs = [tmp_path / name for name in ["thesis.txt", "notes.kernel", "f" * 64]]
    for path in theirs:
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    cache = opened(tmp_path, 2000)
    for key in "abc":
        cache.put(key, bytes(1000))
    assert set(tmp_path.iterdir()) == {*theirs, entry(tmp_path, "c")}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_abandoned_writes_are_cleared_but_not_those_in_progress(folder):
    folder.mkdir(mode=0o700, parents=True)
    abandoned, in_progress = (Path(f"{entry(folder, key)}.x1_y.partial") for key in "ab")
    abandoned.touch()
    in_progress.touch()
    os.utime(abandoned, (0, 0))
    opened(folder).put("c", b"code")
    assert (abandoned.exists(), in_progress.exists()) == (False, True)
    opened(folder).clear()
    assert not in_progress.exists()


@pytest.mark.parametrize(
    ("owner", "call", "code"), [(tempfile, "mkstemp", errno.EROFS), (Path, "replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_warns_once_and_loses_nothing(
    folder, monkeypatch, owner, call, code
):
    def fail(*args, **kwargs):  # Modes alone would not stop root.
        raise OSError(code, os.strerror(code))

    cache = opened(folder)
    cache.put("old", b"0")
    monkeypatch.setattr(owner, call, fail)
    with warnings.catch_warnings(record=True, action="always") as seen:
        cache.put("a", b"1")
        cache.put("b", b"2")
    assert [os.strerror(code) in str(warning.message) for warning in seen] == [True]
    assert [cache.get(key) for key in ["old", "a", "b"]] == [b"0", b"1", b"2"]
    assert list(folder.iterdir()) == [entry(folder, "old")]


def test_a_file_in_place_of_the_folder_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("mine")
    cache = opened(tmp_path / "file")
    with pytest.warns(BrazeWarning, match="cannot be written"):
        cache.put("key", b"code")
    assert (cache.get("key"), (tmp_path / "file").read_text()) == (b"code", "mine")


def test_what_exceeds_the_cap_stays_in_memory(folder):
    off, small = opened(folder, 0), opened(folder, 100)
    off.put("key", bytes(200))
    with pytest.warns(BrazeWarning, match="BRAZE_CACHE_SIZE"):
        small.put("key", bytes(200))
    assert off.get("key") == small.get("key") == bytes(200)
    assert not folder.exists()


def test_two_processes_never_see_half_an_entry(folder):
    code = """
import sys
from braze.runtime.cache import kernel_cache
print(flush=True)
sys.stdin.read()
for step in range(200):
    kernel_cache().put(str(step % 3), sys.argv[1].encode() * 100_000)
    assert kernel_cache().get(str(step % 3)) in (b"a" * 100_000, b"b" * 100_000)
"""
    environment = os.environ | {"BRAZE_CACHE_DIR": str(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        subprocess.Popen([sys.executable, "-c", code, "a"], env=environment, **pipes) as a,
        subprocess.Popen([sys.executable, "-c", code, "b"], env=environment, **pipes) as b,
    ):
        for writer in (a, b):
            writer.stdout.readline()
        for writer in (a, b):  # Both are ready, so they start together.
            writer.stdin.close()
        assert [(w.stdout.read(), w.wait()) for w in (a, b)] == [(b"", 0), (b"", 0)]
    assert set(folder.iterdir()) == {entry(folder, key) for key in "012"}


def test_first_use_fixes_the_folder(tmp_path):
    assert kernel_cache().folder == Path(os.environ["BRAZE_CACHE_DIR"])
    with pytest.raises(SettingError, match="CACHE_DIR"), settings.override(cache_dir=tmp_path):
        pass
