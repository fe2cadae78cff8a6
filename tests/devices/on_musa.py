"""The runtime, the engine, sparse layers and fusion on the `musa` double. See test_musa.py.

The reference operators stand in for the device's kernels.
"""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import braze
import braze.sparse as sp
from braze import LLM, SamplingParams, ops, runtime, settings
from braze.backends.reference import backend as reference
from braze.cli import check
from braze.errors import ArgumentError, BrazeWarning, DeviceError, OutOfMemoryError
from braze.llm.engine.runner import Runner
from braze.ops import selection
from braze.settings import scope
from tests.devices import musa
from tests.devices.musa import Event
from tests.devices.test_musa import MODELS, MODELS_VARIABLE
from tests.llm.checkpoints import prompt_of, random_tokens

musa.register()
MUSA = musa.module
# Not the current device, so that a bare "musa" is as wrong as a bare "cpu".
DEVICE = torch.device("musa:2")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(scope, "_fixed", {})
    monkeypatch.setattr(reference, "compute", MUSA.kernel()(reference.compute))
    MUSA.events.clear()
    MUSA.reads.clear()
    with settings.override(backend="reference"):
        yield
    assert MUSA.current_device() == 0


def logged(*names):
    return [event for event in MUSA.events if event.name in names]


def test_the_double_catches_stray_tensors_and_reads():
    x = torch.ones(3, device=DEVICE)
    for stray in (torch.ones(3), torch.ones(3, device="musa")):
        with pytest.raises(RuntimeError, match="same device"):
            x + stray
    with pytest.raises(RuntimeError, match="same device"):
        x[torch.tensor([0])]
    for read in (x.tolist, x.cpu, x[0].item, x.nonzero, x.unique, lambda: x[x > 0]):
        MUSA.reads.clear()
        read()
        assert MUSA.reads


def test_the_freest_device_is_chosen():
    assert list(map(str, runtime.list_devices())) == ["cpu", "musa:0", "musa:1", "musa:2"]
    assert runtime.resolve_device() == torch.device("musa:1")
    held = runtime.allocate((3, musa.GIB), torch.uint8)
    assert (held.device.index, runtime.resolve_device()) == (1, DEVICE)
    with pytest.raises(DeviceError, match="Present: cpu, musa:0, musa:1, musa:2"):
        runtime.resolve_device("musa:3")


def test_a_hidden_device_is_never_chosen(monkeypatch):
    monkeypatch.setenv("BRAZE_VISIBLE_DEVICES", "0,2")
    assert runtime.allocate((1,), torch.uint8).device == DEVICE


def test_each_device_has_its_own_properties():
    for index, report in enumerate(musa.REPORTS):
        assert runtime.properties(f"musa:{index}") == runtime.DeviceProperties(
            name=report.name,
            capability=(report.major, report.minor),
            compute_units=report.multi_processor_count,
            warp_size=report.warp_size,
            threads_per_block=report.max_threads_per_block,
            total_memory=report.total_memory,
        )


@pytest.mark.parametrize("index", range(3))
def test_each_call_reaches_its_own_device(index):
    device, other = f"musa:{index}", (index + 1) % 3
    values, back = torch.arange(6.0), torch.zeros(6)
    with MUSA.device(other):
        before = runtime.memory_usage(device)
        tensor = runtime.allocate((6,), torch.float32, device)
        assert runtime.memory_usage(device) == (before.used + 24, before.free - 24, before.total)
        runtime.copy(values, tensor)
        runtime.copy(tensor, back, blocking=False)
        runtime.synchronize(device)
        runtime.fill(tensor, 7)
        MUSA.seeds.clear()
        runtime.seed(5, device)
        assert MUSA.current_device() == other
    names = "empty", "copy_", "synchronize", "copy_", "synchronize", "fill_"
    assert MUSA.events == [Event(name, index, index) for name in names]
    assert (back.tolist(), tensor.tolist(), MUSA.seeds) == (values.tolist(), [7] * 6, {index: 5})


def test_a_copy_between_devices_waits_for_the_receiver():
    source = torch.arange(4, device="musa:1")
    destination = runtime.allocate((4,), torch.int64, DEVICE, alignment=4096)
    MUSA.events.clear()
    runtime.copy(source, destination)
    assert MUSA.events == [Event("copy_", 2, 2), Event("synchronize", 2, 2)]
    assert (destination.tolist(), destination.data_ptr() % 4096) == ([0, 1, 2, 3], 0)


def test_a_failure_raises(monkeypatch):
    with pytest.raises(OutOfMemoryError, match="musa:0"):
        runtime.allocate((3, musa.GIB), torch.uint8, "musa:0")

    def lost():
        raise RuntimeError("the device was lost")

    monkeypatch.setattr(MUSA, "synchronize", lost)
    with pytest.raises(DeviceError, match="musa:2 failed: the device was lost"):
        runtime.synchronize(DEVICE)


def test_a_grid_follows_the_device_and_the_settings(monkeypatch):
    assert [runtime.grid(items, "musa:0") for items in (0, 1, 33, 129, 10**9)] == [
        (0, 32),
        (1, 32),
        (1, 64),
        (2, 128),
        (128, 128),
    ]
    assert runtime.grid(10**9, DEVICE) == (384, 512)
    monkeypatch.setenv("VLLM_BR_DEVICE_WARP_SIZE", "16")
    monkeypatch.setenv("VLLM_BR_DEVICE_SPC_NUM", "2")
    assert runtime.grid(10**9, DEVICE) == (16, 128)


def test_with_no_triton_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    selection._named.cache_clear()
    with settings.override(backend="auto"), pytest.warns(BrazeWarning) as caught:
        results = [ops.rms_norm(torch.ones(2, 4, device=f"musa:{i}")) for i in range(3)]
    assert [result.device.index for result in results] == [0, 1, 2]
    assert len(caught) == 1
    assert ".[gpu]" in str(caught[0].message)


def test_check_runs_on_the_device_and_leaves_out_the_hosts_all_reduce(capsys):
    assert check.report(str(DEVICE), None, ["rotary"])
    assert "on musa:2 (Double 2)" in capsys.readouterr().out
    assert {event.index for event in MUSA.events} == {DEVICE.index}
    with pytest.raises(ArgumentError, match="no operator 'all_reduce' on musa"):
        check.report(str(DEVICE), None, ["all_reduce"])


@pytest.fixture
def decode_reads(monkeypatch):
    """For each decode step, how many sequences it had and what it read back."""
    steps, run = [], Runner.run

    def watched(runner, plan):
        MUSA.reads.clear()
        result = run(runner, plan)
        if all(len(chunk.token_ids) == 1 for chunk in plan.chunks):
            steps.append((len(plan.chunks), [count for _, count in MUSA.reads]))
        return result

    monkeypatch.setattr(Runner, "run", watched)
    return steps


def generate(folder, device, quantization, decode_reads):
    params = [
        SamplingParams(max_tokens=5, temperature=0, ignore_eos=True),
        SamplingParams(max_tokens=3, seed=1, top_p=0.9, ignore_eos=True),
        SamplingParams(max_tokens=3, seed=2, repetition_penalty=1.3, ignore_eos=True),
    ]
    with LLM(folder, quantization=quantization, device=device, kv_cache_tokens=256) as llm:
        decode_reads.clear()  # Of the warm-up.
        results = llm.generate([prompt_of(count, count) for count in (5, 33, 9)], params)
        return [result.outputs[0].token_ids for result in results], llm.logits(random_tokens(7))


@pytest.mark.parametrize(("family", "quantization"), MODELS.items())
def test_the_engine_reads_back_only_the_sampled_tokens(family, quantization, decode_reads):
    folder = Path(os.environ[MODELS_VARIABLE]) / family
    tokens, logits = generate(folder, DEVICE, quantization, decode_reads)
    assert decode_reads == [(3, [3]), (3, [3]), (1, [1]), (1, [1])]
    assert {event.index for event in MUSA.events} == {DEVICE.index}
    expected_tokens, expected_logits = generate(folder, "cpu", quantization, decode_reads)
    assert tokens == expected_tokens
    torch.testing.assert_close(logits.cpu(), expected_logits, atol=1e-4, rtol=1e-4)


def voxels(device):
    generator = torch.Generator().manual_seed(0)
    cells = torch.randperm(2 * 6**3, generator=generator)[:90].sort().values
    coords = torch.stack(torch.unravel_index(cells, (2, 6, 6, 6)), 1).int()
    return sp.SparseTensor(torch.randn(90, 16, generator=generator).to(device), coords.to(device))


SPARSE_LAYERS = {
    "convolution": lambda: [sp.SparseConv3d(16, 8, 3), sp.SparseGroupNorm(2, 8), sp.SparseSiLU()],
    "strided": lambda: [
        sp.SparseConv3d(16, 8, 2, stride=2, padding=0, indice_key="down"),
        sp.SparseInverseConv3d(8, 4, 2, stride=2, indice_key="down"),
    ],
    "resampling": lambda: [sp.SparseDownsample(2), sp.SparseUpsample(2), sp.SparseSubdivide()],
    **{
        mode: lambda mode=mode: [
            sp.transformer.SparseTransformerBlock(
                16, 2, attn_mode=mode, window_size=4, use_rope=mode == "full", qk_rms_norm=True
            )
        ]
        for mode in ("full", "windowed", "serialized")
    },
}


@pytest.mark.parametrize("name", SPARSE_LAYERS)
def test_sparse_layers_stay_on_their_device(name):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*SPARSE_LAYERS[name]()).requires_grad_(False)
    expected = layers(voxels("cpu"))
    actual = layers.to(DEVICE)(voxels(DEVICE))
    assert (actual.feats.device, actual.coords.device) == (DEVICE, DEVICE)
    assert {event.index for event in MUSA.events} == {DEVICE.index}
    torch.testing.assert_close(actual.coords.cpu(), expected.coords)
    torch.testing.assert_close(actual.feats.cpu(), expected.feats, atol=1e-4, rtol=1e-4)


def chain(x, weight):
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
    return (F.gelu(F.linear(x, weight)) * 0.5 + 1).softmax(-1)


def test_fusion_stays_on_its_device_and_reads_nothing(monkeypatch):
    # The double's memory is borrowed, which fusion would take for NumPy's.
    monkeypatch.setattr(torch.UntypedStorage, "resizable", lambda storage: True)
    x, weight = torch.randn(9, 24), torch.randn(13, 24)
    arguments = x.to(DEVICE), weight.to(DEVICE)
    with settings.override(fusion_min_elements=0), torch.no_grad(), braze.fuse() as report:
        result = chain(*arguments)
        runtime.synchronize(DEVICE)
        assert report.fused_ops >= 8
        assert MUSA.events[-1] == Event("synchronize", 2, 2)
    assert (result.device, MUSA.reads) == (DEVICE, [])
    torch.testing.assert_close(result.cpu(), chain(x, weight))
