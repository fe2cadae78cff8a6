"""Where a setting's value comes from, when it may change, and what a bad one says."""

import asyncio
import logging
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import pytest

from braze import settings
from braze.errors import BrazeWarning, SettingError
from braze.runtime.cache import kernel_cache
from braze.settings import current, override, page, pinned, scope
from braze.settings.schema import About, Schema


@pytest.fixture(autouse=True)
def _nothing_fixed(monkeypatch):
    monkeypatch.setattr(scope, "_fixed", {})


def described(name):
    row = next(row for row in settings.describe() if row.name == name)
    return row.value, row.source


def test_override_beats_variable_beats_alias_beats_default(monkeypatch):
    assert described("quantization") == ("auto", "default")
    monkeypatch.setenv("VLLM_BR_QUANT_METHOD", "INT4")
    assert described("quantization") == ("int4", "VLLM_BR_QUANT_METHOD")
    monkeypatch.setenv("BRAZE_QUANTIZATION", "none")
    assert described("quantization") == ("none", "BRAZE_QUANTIZATION")
    with override(quantization="int8"):
        assert described("quantization") == ("int8", "override")
    monkeypatch.setenv("BRAZE_QUANTIZATION", "  ")
    assert described("quantization") == ("int4", "VLLM_BR_QUANT_METHOD")


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        *[("BRAZE_DEBUG", text, "debug", True) for text in ["1", "True", "t", " YES ", "on"]],
        *[("BRAZE_PAGED_KV", text, "paged_kv", False) for text in ["0", "false", "F", "no", "Off"]],
        ("BRAZE_BACKEND", " Reference", "backend", "reference"),
        ("BRAZE_CPU_TARGET", "AVX512-VNNI", "cpu_target", "avx512-vnni"),
        ("BRAZE_CACHE_SIZE", "64MiB", "cache_size", 64 * 2**20),
        ("BRAZE_CACHE_SIZE", "1000", "cache_size", 1000),
        ("BRAZE_CACHE_DIR", "~/Kernels", "cache_dir", Path.home() / "Kernels"),
        ("VLLM_BR_DEVICE_SPC_NUM", "16", "compute_units", 16),
        ("SPARSE_DEBUG", "1", "debug", True),
        ("VLLM_BR_WEIGHT_TYPE", "NUMA", "weight_layout", "sliced"),
        ("VLLM_BR_WEIGHT_TYPE", "UMA", "weight_layout", "shared"),
        ("IXFORMER_GEMV_THRESHOLD", "0", "gemv_threshold", 0),
        ("VLLM_BR_USE_PAGED_ATTN", "False", "paged_kv", False),
        ("IXFORMER_PAGED_ATTENTION_ALGO", "ixinfer", "paged_attention", "single-pass"),
        ("IXFORMER_PAGED_ATTENTION_ALGO", "ixformer", "paged_attention", "split"),
        ("IXFORMER_UNPAD_ATTENTION_ALGO", "ixinfer", "varlen_attention", "tiled"),
        ("IXFORMER_UNPAD_ATTENTION_ALGO", "ixinfer-ex", "varlen_attention", "sdpa"),
        ("BRAZE_VISIBLE_DEVICES", " 2, 0", "visible_devices", (2, 0)),
        ("BRAZE_VISIBLE_DEVICES", "ALL", "visible_devices", None),
        ("VLLM_BR_DEVICE_WARP_SIZE", "64", "warp_size", 64),
        ("VLLM_BR_STATIC_MOE_DECODER_MAX_LEN", "8", "moe_static_max_tokens", 8),
        ("VLLM_BR_QUANT_METHOD", "none", "quantization", "none"),
        *[("SPARSE_BACKEND", text, "sparse_conv", "auto") for text in ["spconv", "torchsparse"]],
        ("SPARSE_ATTN_BACKEND", "tiled", "sparse_attention", "tiled"),
        *[
            (variable, text, "sparse_attention", "auto")
            for variable in ["SPARSE_ATTN_BACKEND", "ATTN_BACKEND"]
            for text in ["xformers", "flash_attn", "sdpa", "naive"]
        ],
        ("BRAZE_COMM_BACKEND", "NCCL", "comm_backend", "nccl"),
        ("VLLM_SCCL_SO_PATH", "/opt/Lib/sccl.so", "comm_library", Path("/opt/Lib/sccl.so")),
        ("IXFORMER_COMM_SHM_SIZE", "4096", "comm_shm_size", 4096),
        ("BRAZE_COMM_TIMEOUT", "0.5", "comm_timeout", 0.5),
        ("VLLM_BR_USE_FUSED_ALLREDUCE", "4", "fused_allreduce", 4),
        ("VLLM_BR_USE_CPU_ALL_REDUCE", "1", "host_allreduce", True),
        ("VLLM_BR_USE_FP32_ALL_REDUCE", "0", "fp32_allreduce", False),
        ("VLLM_PP_CPU_SEND_RECV", "1", "host_pipeline", True),
        ("IXFORMER_ENABLE_OVERLAP_COMM", "1", "overlap", True),
        ("IXFORMER_OVERLAP_CHUNKS", "3", "overlap_chunks", 3),
        ("IXFORMER_OVERLAP_SPLIT_RATIO", "0.25", "overlap_split_ratio", 0.25),
        ("IXFORMER_OVERLAP_GEMM_METHOD", "0", "overlap_gemm", "braze"),
        ("IXFORMER_OVERLAP_GEMM_METHOD", "1", "overlap_gemm", "torch"),
        ("VLLM_BR_EMBEDDING_S0B", "false", "shard_embedding", False),
        ("VLLM_BR_ENABLE_TP_GROUPS_IN_SUPERNODE", "0", "group_by_topology", False),
        ("VLLM_RANDOMIZE_DP_DUMMY_INPUTS", "1", "randomize_dummy_inputs", True),
    ],
)
def test_variables_are_parsed(monkeypatch, variable, text, name, value):
    monkeypatch.setenv(variable, text)
    assert getattr(current(), name) == value
    assert described(name)[1] == variable  # Some of the values are the defaults.


@pytest.mark.parametrize(
    ("variable", "text", "allowed"),
    [
        ("BRAZE_QUANTIZATION", "FP8", "int8, int4, none"),
        ("BRAZE_DEBUG", "maybe", "on/off"),
        ("BRAZE_COMPUTE_UNITS", "0", "at least 1"),
        ("BRAZE_GEMV_THRESHOLD", "-1", "at least 0"),
        ("BRAZE_GEMV_THRESHOLD", "1.5", "an integer"),
        ("BRAZE_CACHE_SIZE", "-5MiB", "64MiB"),
        ("BRAZE_CACHE_SIZE", "5 pages", "64MiB"),
        ("BRAZE_PAGED_ATTENTION", "ixinfer", "single-pass"),
        ("IXFORMER_PAGED_ATTENTION_ALGO", "other", "ixinfer, ixformer"),
        ("BRAZE_VISIBLE_DEVICES", "0,-1", "indices"),
        ("BRAZE_VISIBLE_DEVICES", "cuda:0", "indices"),
        ("BRAZE_COMM_SHM_SIZE", "0", "above 0"),
        ("BRAZE_COMM_TIMEOUT", "inf", "above 0"),
        ("BRAZE_OVERLAP_CHUNKS", "0", "at least 1"),
        ("BRAZE_OVERLAP_SPLIT_RATIO", "1", "between 0 and 1"),
        ("BRAZE_OVERLAP_SPLIT_RATIO", "nan", "between 0 and 1"),
        ("IXFORMER_OVERLAP_GEMM_METHOD", "2", "braze, torch, 0, 1"),
    ],
)
def test_a_bad_variable_is_named_with_what_is_allowed(monkeypatch, variable, text, allowed):
    monkeypatch.setenv(variable, text)
    for _ in range(2):  # The first failure must not leave stale values in force.
        with pytest.raises(SettingError, match=f"{variable}='{text}'.*{allowed}"):
            current()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"quantization": "fp8"}, "quantization='fp8'.*int8, int4, none"),
        ({"compute_units": True}, "compute_units=True"),
        ({"cache_size": -1}, "cache_size=-1"),
        ({"backend": None}, "backend=None"),
        ({"quantisation": "int8"}, "nearest is 'quantization'"),
    ],
)
def test_a_bad_override_is_refused_and_changes_nothing(values, message):
    before = current()
    with pytest.raises(SettingError, match=message), override(**values):
        pass
    assert current() == before


def test_an_unknown_variable_warns_once_with_the_nearest_name(monkeypatch):
    monkeypatch.setenv("BRAZE_BAKEND", "cpu")
    with pytest.warns(BrazeWarning, match="BRAZE_BAKEND.*BRAZE_BACKEND"):
        assert current().backend == "auto"
    with warnings.catch_warnings(action="error"), override(debug=False):
        current()


def test_the_first_of_two_aliases_wins(monkeypatch):
    class Example(Schema):
        colour: Annotated[str, About("", {"FIRST": {"a": "red"}, "SECOND": {"a": "blue"}})] = ""

    monkeypatch.setattr(os, "environ", {"SECOND": "a"})
    assert Example().colour == "blue"
    monkeypatch.setenv("FIRST", "a")
    assert Example().colour == "red"


def test_the_sparse_attention_alias_beats_the_dense_one(monkeypatch):
    monkeypatch.setenv("ATTN_BACKEND", "sdpa")
    monkeypatch.setenv("SPARSE_ATTN_BACKEND", "tiled")
    assert described("sparse_attention") == ("tiled", "SPARSE_ATTN_BACKEND")


def test_the_cache_takes_its_folder_and_its_cap_from_the_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("BRAZE_CACHE_SIZE", "4KiB")
    cache = kernel_cache.__wrapped__()
    for key in "abcdefgh":
        cache.put(key, bytes(1000))
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "kernels").iterdir()) <= 4096


def test_nothing_is_parsed_until_something_changes(monkeypatch):
    assert current() is current()
    with override(backend="cpu"):
        assert current() is current()
        monkeypatch.setenv("BRAZE_GEMV_THRESHOLD", "3")
        assert (current().backend, current().gemv_threshold) == ("cpu", 3)


def test_the_environment_is_read_through_its_public_interface(monkeypatch):
    class Strict(dict):
        def __getattr__(self, name):
            raise AssertionError(f"os.environ.{name} was read")

    monkeypatch.setattr(os, "environ", Strict(os.environ))
    for text in ("3", "4"):
        os.environ["IXFORMER_GEMV_THRESHOLD"] = text
        assert current().gemv_threshold == int(text)
    del os.environ["IXFORMER_GEMV_THRESHOLD"]
    assert current().gemv_threshold is None


def test_a_variable_that_comes_as_another_goes_is_seen(monkeypatch):
    monkeypatch.setenv("UNRELATED", "1")
    assert current().gemv_threshold is None
    monkeypatch.delenv("UNRELATED")
    monkeypatch.setenv("BRAZE_GEMV_THRESHOLD", "3")
    time.sleep(0.002)
    assert current().gemv_threshold == 3


def test_a_snapshot_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        current().backend = "cpu"


def test_overrides_nest_and_unwind_on_errors():
    with override(backend="cpu", compute_units=1):
        with pytest.raises(ZeroDivisionError), override(backend="reference") as inner:
            _ = 1 / 0
        assert (inner.backend, inner.compute_units) == ("reference", 1)
        assert current().backend == "cpu"
    assert current().backend == "auto"


def test_overrides_stay_in_their_thread_or_task():
    async def seen_inside(backend):
        with override(backend=backend):
            await asyncio.sleep(0)
            return current().backend

    async def both():
        return await asyncio.gather(seen_inside("cpu"), seen_inside("reference"))

    assert asyncio.run(both()) == ["cpu", "reference"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(current).result().backend == "auto"
        with override(backend="cpu"):
            assert pool.submit(current).result().backend == "auto"


def test_a_pinned_snapshot_ignores_later_changes(monkeypatch):
    with override(quantization="none") as snapshot:
        pass
    monkeypatch.setenv("BRAZE_PAGED_KV", "off")
    with override(backend="reference"):
        with pinned(snapshot):
            assert current() is snapshot
            with override(compute_units=1):
                assert current() == snapshot.model_copy(update={"compute_units": 1})
        assert (current().backend, current().paged_kv) == ("reference", False)


def test_a_static_setting_may_change_until_its_first_use(monkeypatch):
    assert described("cache_size") == ("1GiB", "default")
    monkeypatch.setenv("BRAZE_CACHE_SIZE", "1MiB")
    assert settings.fix("cache_size").cache_size == 2**20
    with override(cache_size="1024KiB"):
        assert current().cache_size == 2**20
    message = "BRAZE_CACHE_SIZE was fixed at 1MiB.*2MiB"
    with pytest.raises(SettingError, match=message), override(cache_size="2MiB"):
        pass
    monkeypatch.setenv("BRAZE_CACHE_SIZE", "2MiB")
    with pytest.raises(SettingError, match=message):
        current()


def test_a_setting_fixed_inside_an_override_outlives_it():
    current()
    with override(cache_size="1MiB"):
        settings.fix("cache_size")
    assert described("cache_size") == ("1MiB", "override")


def test_debug_prints_the_log_only_while_on(capsys, caplog):
    log = logging.getLogger("braze")
    with override(debug=True):
        log.debug("compiled %s", "linear")
    log.debug("unseen")
    assert capsys.readouterr() == ("", "braze: compiled linear\n")
    assert "unseen" not in caplog.text


def test_the_settings_page_is_current():
    written = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert written == page.render(), "run `make docs`"
