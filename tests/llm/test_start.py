"""A second start takes its packed weights from the cache, and only when they are still right."""

import os
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from braze import LLM, cache, errors, settings
from braze.cli.cache import app
from braze.errors import BrazeWarning
from braze.llm.layers import packed
from braze.llm.layers.loader import WeightLoader
from braze.llm.sources.safetensors import SafetensorsCheckpoint
from braze.runtime.weight_cache import WeightCache
from tests.llm.checkpoints import edit_json, random_tokens, write_checkpoint
from tests.llm.coded import K_QUANTS, coded_logits, write_mixture
from tests.llm.gguf_files import small_llama

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
TOKENS = random_tokens(20)


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    def weight_cache():
        return WeightCache(tmp_path / "cache", settings.current().weight_cache_size)

    for module in (packed, cache):
        monkeypatch.setattr(module, "weight_cache", weight_cache)
    return weight_cache()


@pytest.fixture
def reads(monkeypatch):
    """The names of the matrices that are read."""
    read, names = SafetensorsCheckpoint.read_matrix, []

    def recorded(self, name, shape, runs):
        names.extend([name] * (len(shape) > 1))
        return read(self, name, shape, runs)

    monkeypatch.setattr(SafetensorsCheckpoint, "read_matrix", recorded)
    return names


def logits(model, **options):
    with LLM(model, device="cpu", **options) as llm:
        return llm.logits(TOKENS)


def uncached(model, **options):
    with settings.override(weight_cache_size=0):
        return logits(model, **options)


def test_a_second_start_reads_no_matrix_and_gives_the_same_bits(model, reads, weights):
    formats = "int8", "int4", "none"
    expected = [uncached(model, quantization=format) for format in formats]
    assert not weights.entries()
    for is_first in (True, False):
        reads.clear()
        for format, bits in zip(formats, expected, strict=True):
            assert torch.equal(logits(model, quantization=format), bits)
        assert bool(reads) == is_first


def test_a_mixture_of_a_files_own_codes_is_cached_with_its_warning(tmp_path, reads):
    folder, results = write_mixture(tmp_path / "model", K_QUANTS), []
    for _ in range(2):
        reads.clear()
        errors._warned.clear()
        with pytest.warns(BrazeWarning, match="widening"):
            results.append(coded_logits(folder, {"stacks": True}))
    assert not reads
    assert (results[0] == results[1]).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_first_start_already_runs_from_the_shared_file(model, weights):
    with LLM(model, device="cpu"):
        [entry] = weights.folder.iterdir()
        assert str(entry) in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="its files have no time of last change")
def test_a_file_rewritten_in_place_under_its_old_times_is_packed_again(model, weights):
    before, path = logits(model), model / "model.safetensors"
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2 // 8 * 8)
        file.write(bytes(8000))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = logits(model)
    assert torch.equal(after, uncached(model))
    assert not torch.equal(after, before)
    assert len(weights.entries()) == 1


def test_other_weights_under_the_same_stamp_are_packed_again(model, monkeypatch):
    path = model / "model.safetensors"
    first = packed.stamp(path)
    before = logits(model)
    for module in ("layers.packed", "sources.safetensors"):
        monkeypatch.setattr(f"braze.llm.{module}.stamp", lambda at: first if at == path else None)
    path.write_bytes(path.read_bytes()[:-20_000] + bytes(20_000))
    after = logits(model)
    assert torch.equal(after, uncached(model))
    assert not torch.equal(after, before)


def test_a_file_that_changes_while_it_is_read_is_refused(model, weights, monkeypatch):
    read = SafetensorsCheckpoint.read_matrix

    def touched(self, *arguments):
        (model / "model.safetensors").touch()
        return read(self, *arguments)

    monkeypatch.setattr(SafetensorsCheckpoint, "read_matrix", touched)
    with pytest.raises(errors.ModelError, match="changed while"):
        logits(model)
    assert not weights.entries()


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_file_replaced_once_it_is_open_is_refused(model, tmp_path, weights, monkeypatch, kind):
    path = model / "model.safetensors"
    if kind == "gguf":
        model = path = small_llama().write(tmp_path / "model.gguf")
    newer = tmp_path / "newer"
    newer.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    with monkeypatch.context() as patch:
        patch.setattr(WeightLoader, "check_fits", lambda *_: newer.replace(path))
        with pytest.raises(errors.ModelError, match="changed while"):
            logits(model)
    assert not weights.entries()
    assert torch.equal(logits(model), uncached(model))
    assert weights.entries()


@pytest.mark.parametrize("change", ["entry", "config", "version", "instruction set"])
def test_an_entry_that_no_longer_holds_is_made_again(model, reads, weights, monkeypatch, change):
    expected = logits(model)
    if change == "entry":
        with next(weights.folder.iterdir()).open("r+b") as file:
            file.write(b"altered")
    elif change == "config":
        edit_json(model / "config.json", note="edited")
    elif change == "version":
        monkeypatch.setattr(packed, "source_digest", lambda *_: "another")
    else:
        monkeypatch.setattr(packed, "current_target", lambda: Path("another"))
    for packs in (True, False):
        reads.clear()
        assert torch.equal(logits(model), expected)
        assert bool(reads) == packs


def test_a_model_loads_where_nothing_can_be_cached(model, weights):
    weights.folder.write_text("a file in the folder's place")
    with pytest.warns(BrazeWarning, match="weight cache .* cannot be written"):
        assert torch.equal(logits(model), uncached(model))


def test_the_command_shows_and_clears_the_weights(model, weights, monkeypatch):
    logits(model)
    monkeypatch.setattr(cache, "kernel_cache", lambda: WeightCache(model / "no kernels", 0))
    assert f"{model.resolve()} int8" in CliRunner().invoke(app, ["list"]).stdout
    assert CliRunner().invoke(app, ["clear"]).exit_code == 0
    assert not list(weights.folder.iterdir())
