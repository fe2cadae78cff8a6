"""How a model is cut up, and the layouts that are refused before anything starts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from braze import LLM, errors, settings
from braze.distributed.topology import Place
from braze.llm.parallel import mesh
from braze.llm.parallel.layers import overlap_chunks
from braze.llm.parallel.layout import split, split_heads
from braze.llm.parallel.processes import Processes
from tests.llm.checkpoints import edit_json, write_checkpoint


@given(st.integers(1, 3000), st.integers(1, 16))
def test_runs_cover_a_width_in_whole_blocks(size, parts):
    runs = split(size, min(parts, size), 64)
    assert [index for run in runs for index in run] == list(range(size))
    assert all(runs)
    assert max(map(len, runs)) - min(map(len, runs)) < 128
    assert size < 64 * parts or not any(run.start % 64 for run in runs)


@given(st.integers(1, 8), st.integers(1, 7), st.data())
def test_every_head_is_on_one_rank_with_its_keys(keys, group, data):
    parts = data.draw(st.integers(1, keys * group))
    shares = split_heads(keys * group, keys, parts)
    assert len(shares) == parts
    assert [head for queries, _ in shares for head in queries] == list(range(keys * group))
    for queries, own_keys in shares:
        assert {head // group for head in queries} == set(own_keys)


@given(st.integers(0, 40), st.integers(1, 6), st.none() | st.floats(0.01, 0.99))
def test_overlap_chunks_cover_the_rows(rows, count, ratio):
    with settings.override(overlap=True, overlap_chunks=count, overlap_split_ratio=ratio):
        chunks = [range(rows)[chunk] for chunk in overlap_chunks(rows)]
    assert [row for chunk in chunks for row in chunk] == list(range(rows))
    assert all(chunks)
    assert len(chunks) == min(count, rows)


def test_ranks_take_whole_cores_of_their_own_host(monkeypatch):
    bound, cores = [], [frozenset({core, core + 5}) for core in range(5)]
    monkeypatch.setattr(mesh.topology, "cores", lambda cpus: cores)
    monkeypatch.setattr(mesh, "usable_cores", lambda: 5)
    monkeypatch.setattr(mesh, "bind", bound.append)
    places = [Place(host, frozenset(range(10)), torch.device("cpu"), frozenset()) for host in "aba"]
    assert [mesh.take_cores(places, rank) for rank in range(3)] == [2, 5, 2]
    assert bound == [{0, 1, 2, 5, 6, 7}, set(range(10)), {3, 4, 8, 9}]
    assert mesh.take_cores(places[:1] * 6, 0) == 1


@pytest.mark.parametrize(("units", "taken"), [(None, 1), (2, 2), (4, 4), (9, 5)])
def test_ranks_take_efficiency_cores_only_if_asked(monkeypatch, units, taken):
    bound = []
    monkeypatch.setattr(mesh.topology, "cores", lambda _: [frozenset({0, 1}), frozenset({2, 3})])
    monkeypatch.setattr(mesh, "usable_cores", lambda: 2)
    monkeypatch.setattr(mesh, "compute_units", lambda: units)
    monkeypatch.setattr(mesh, "bind", bound.append)
    places = [Place("a", frozenset(range(10)), torch.device("cpu"), frozenset())] * 2
    with settings.override(compute_units=units):
        assert [mesh.take_cores(places, rank) for rank in range(2)] == [taken] * 2
    assert bound == ([{0, 1, 4, 6, 8}, {2, 3, 5, 7, 9}] if taken > 2 else [{0, 1}, {2, 3}])


MIXTURE = {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
}
TWO = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("options", "fields", "values", "reason"),
    [
        ({"tensor_parallel_size": 7}, {}, {}, "is 7, but the model has only 6 attention heads"),
        ({"tensor_parallel_size": 4}, {"intermediate_size": 3}, {}, "only 3 columns"),
        ({"pipeline_parallel_size": 3}, {}, {}, "is 3, but the model has only 2 layers"),
        ({"data_parallel_size": 3}, MIXTURE, {}, "is 3, but the model has only 2 experts"),
        ({"data_parallel_size": 10**6}, {}, {}, "1000000 ranks need .* MB before any weights"),
        ({"enable_expert_parallel": True}, {}, {}, "needs a mixture of experts"),
        ({"enable_expert_parallel": True}, MIXTURE, {}, "needs a data_parallel_size above 1"),
        ({"enable_expert_parallel": 1}, {}, {}, "True or False"),
        ({"data_parallel_size": 0}, {}, {}, "data_parallel_size must be at least 1"),
        ({"tensor_parallel_size": None}, {}, {}, "tensor_parallel_size must be an integer, not"),
        (TWO, {}, {"overlap": True, "overlap_gemm": "torch"}, "needs float weights"),
        (TWO, {}, {"comm_backend": "pigeon"}, "BRAZE_COMM_BACKEND is 'pigeon'.*gloo"),
    ],
)
def test_impossible_layouts_are_refused(monkeypatch, tmp_path, options, fields, values, reason):
    edit_json(write_checkpoint(tmp_path) / "config.json", **fields)
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(Processes, "start", lambda *_: pytest.fail("ranks were started"))
    with settings.override(**values), pytest.raises(errors.BrazeError, match=reason):
        LLM(tmp_path, device="cpu", **options)


def test_each_rank_needs_a_device(monkeypatch):
    present = [torch.device(name) for name in ("cpu", "cuda:1", "cuda:3")]
    monkeypatch.setattr(mesh, "list_devices", lambda: present)
    assert mesh.rank_devices("cuda", 2) == present[1:]
    with pytest.raises(errors.DeviceError, match=r"3 ranks .* has 2: cuda:1, cuda:3"):
        mesh.rank_devices("cuda", 3)
