"""The cache as a file: listing, clearing, and what an import takes or refuses."""

import errno
import json
import os
import stat
import sys
import zipfile

import pytest

from braze import cache
from braze.errors import ArgumentError, BrazeError, MissingFileError, StateError
from braze.runtime import cache as disk
from braze.runtime.cache import KernelCache
from braze.runtime.weight_cache import WeightCache

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Make a folder the process's cache."""

    def use(name, max_bytes=2**20):
        opened = KernelCache(tmp_path / name, max_bytes)
        monkeypatch.setattr(cache, "kernel_cache", lambda: opened)
        monkeypatch.setattr(cache, "weight_cache", lambda: WeightCache(opened.folder, max_bytes))
        return opened

    return use


@pytest.fixture
def exported(use, tmp_path):
    source = use("source")
    source.put("a", b"machine\ncode", name="linear\n int8")
    source.put("b", b"4", "tuning", "threshold")
    source.put("torn", b"machine code")
    source._path("torn").write_bytes(b"braze")
    assert cache.export_to(tmp_path / "warm.zip") == 2
    return tmp_path / "warm.zip"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    change(members, manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(name, content)


def test_an_import_adds_to_the_cache_privately(use, exported):
    target = use("deep/target")
    assert (cache.entries(), cache.clear(), target.folder.exists()) == ([], 0, False)
    assert cache.import_from(exported) == 2
    target.put("own", b"", "plan")
    assert cache.import_from(str(exported)) == 2
    assert [target.get(key) for key in ("a", "b", "own")] == [b"machine\ncode", b"4", b""]
    labels = [entry[:2] for entry in cache.entries()]
    assert labels == [("kernel", "linear int8"), ("plan", ""), ("tuning", "threshold")]
    paths = [target.folder, *target.folder.iterdir()]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in paths]
    assert modes == [0o700, 0o600, 0o600, 0o600] or sys.platform == "win32"


def test_clear_leaves_the_owners_files(exported):
    folder = exported.with_name("source")
    (folder / "notes.txt").write_text("mine")
    assert cache.clear() == 3
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_damage_anywhere_is_refused_or_harmless(use, exported):
    good, source = exported.read_bytes(), use("source")
    wanted = {name: content for name, content, _ in source.files()}
    cut = [good[:length] for length in range(0, len(good), 7)]
    flipped = [good[:i] + bytes([good[i] ^ 0x41]) + good[i + 1 :] for i in range(len(good))]
    for number, damaged in enumerate([*cut, *flipped]):
        exported.write_bytes(damaged)
        target = use(f"target{number}")
        try:
            cache.import_from(exported)
        except ArgumentError:
            assert not target.folder.exists()
        else:  # A date, say, which no checksum covers and nothing reads.
            assert number >= len(cut)
            assert {name: content for name, content, _ in target.files()} == wanted


def renamed(new_name):
    def change(members, manifest):
        old_name = manifest["entries"][-1]
        manifest["entries"][-1] = new_name.format(old_name)
        members[manifest["entries"][-1]] = members.pop(old_name)

    return change


def altered(members, manifest):
    members[manifest["entries"][-1]] += b"\0"


def made_for(fact, value):
    return lambda _, manifest: manifest["origin"].update({fact: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (made_for("braze", "0.0.1"), "made for braze 0.0.1, not"),
        (made_for("llvmlite", "0.1"), "made for llvmlite 0.1, not"),
        (made_for("system", "plan9-mips"), "made for system plan9-mips, not"),
        (made_for("CPU target", "altivec"), "made for CPU target altivec, not"),
        (lambda _, manifest: manifest.clear(), "not an exported cache"),
        (lambda members, _: members.popitem(), "entries that its manifest lists"),
        (altered, "not a sound entry"),
        (renamed("0" * 64 + ".kernel"), "not a sound entry"),
        (renamed("../{}"), "not a sound entry"),
    ],
)
def test_a_foreign_file_changes_nothing(use, exported, tmp_path, change, message):
    rewrite(exported, change)
    use("target").put("own", b"kept")
    before = snapshot(tmp_path)
    with pytest.raises(ArgumentError, match=message):
        cache.import_from(exported)
    assert snapshot(tmp_path) == before


def test_a_file_over_the_cap_or_absent_is_refused(use, exported, tmp_path):
    use("target", max_bytes=100)
    with pytest.raises(ArgumentError, match="BRAZE_CACHE_SIZE allows 100"):
        cache.import_from(exported)
    with pytest.raises(MissingFileError, match="absent"):
        cache.import_from(tmp_path / "absent")
    for path in (tmp_path / "absent" / "warm.zip", tmp_path / "source"):
        with pytest.raises(ArgumentError, match="cannot be written"):
            cache.export_to(path)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "warm.zip"}


@posix
def test_an_export_follows_a_link_and_replaces_no_special_file(exported, tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(tmp_path / "behind.zip")
    cache.export_to(link)
    assert (link.is_symlink(), cache.import_from(tmp_path / "behind.zip")) == (True, 2)
    os.mkfifo(pipe)
    with pytest.raises(ArgumentError, match="not a regular file"):
        cache.export_to(pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("command", [cache.export_to, cache.import_from])
def test_a_path_that_the_system_refuses_is_a_plain_error(exported, tmp_path, command):
    with pytest.raises(BrazeError, match="xxx"):
        command(tmp_path / ("x" * 300))


def test_a_disk_that_fills_midway_changes_nothing(use, exported, monkeypatch):
    target, writes = use("target"), [disk._write_partial]

    def write(path, content):
        if not writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return writes.pop()(path, content)

    monkeypatch.setattr(disk, "_write_partial", write)
    with pytest.raises(StateError, match="No space"):
        cache.import_from(exported)
    assert not list(target.folder.iterdir())


@posix
def test_a_folder_that_others_can_write_is_neither_read_nor_filled(exported):
    exported.with_name("source").chmod(0o777)
    before = exported.read_bytes()
    for command in (cache.export_to, cache.import_from):
        with pytest.raises(StateError, match="another user"):
            command(exported)
    assert exported.read_bytes() == before
