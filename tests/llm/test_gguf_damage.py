"""Truncated GGUF files and lying headers get an error that names the file, in little memory."""

import random
import struct
import tracemalloc

import pytest

from braze.errors import BrazeError, ModelError
from braze.llm.models import read_config
from braze.llm.sources.gguf.header import read_header
from braze.llm.sources.source import open_source
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from tests.llm.gguf_files import Type, small_llama, tokenizer_keys

HUGE = struct.pack("<Q", 2**62)


def write_tiny(path, **vocabulary):
    file = small_llama(hidden_size=32, intermediate_size=2, num_hidden_layers=1, head_dim=2)
    file.metadata |= tokenizer_keys(**vocabulary) | {"general.sampling.top_k": 4}
    file.quantize("token_embd.weight", Type.Q4_0)
    return file.write(path).read_bytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def read_all(path):
    source = open_source(path)
    _, config = read_config(source)
    source.sampling_defaults()
    tokenizer = Tokenizer(tokenizer_files(source.header, config.vocab_size))
    tokenizer.decode(tokenizer.encode("a b é"))
    checkpoint = source.checkpoint(())
    for name, parts in checkpoint._weights.items():
        [tensor] = parts.values()
        if len(tensor.shape) <= 2 and "q_proj" not in name and "k_proj" not in name:
            checkpoint.read(name, tensor.shape, [range(size) for size in tensor.shape])


def test_a_file_cut_anywhere(path):
    data = write_tiny(path)
    end = max(each.offset + each.nbytes for each in read_header(path).tensors.values())
    for size in (*range(80), *range(80, 5000, 37), *range(5000, end, 1999), end - 1):
        path.write_bytes(data[:size])
        with pytest.raises(BrazeError, match=r"model\.gguf is (truncated|a file, but not)"):
            read_header(path)


def test_a_file_cut_after_its_header_was_read(path):
    data = write_tiny(path)
    checkpoint = open_source(path).checkpoint(())
    path.write_bytes(data[:6000])
    with pytest.raises(ModelError, match=r"model\.gguf was cut short"):
        checkpoint.read("model.norm.weight", (32,), [range(32)])


# Each lie is written so many bytes after the end of a landmark.
@pytest.mark.parametrize(
    ("landmark", "distance", "lie", "reason"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, HUGE, "claims"),
        (b"GGUF", 12, HUGE, "claims"),
        (b"GGUF", 20, HUGE, "runs past"),
        (b"ggml.tokens", 0, struct.pack("<I", 77), "unknown type"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "array of arrays"),
        (b"ggml.tokens", 8, HUGE, "strings"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**20), "runs past"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**29), "runs past"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**27), "runs past"),
        (b"blk.0.attn_k", -1, b"q", "twice"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 33), "not rows of Q4_0"),
        (b"token_embd.weight", 12, struct.pack("<Q", 0), "not rows of Q4_0"),
        (b"token_embd.weight", 12, HUGE, "ends at byte"),
        (b"token_embd.weight", 12, struct.pack("<Q", 300), "overlap"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type 999"),
        (b"token_embd.weight", 24, HUGE, "ends at byte"),
        (b"token_embd.weight", 24, struct.pack("<Q", 3), "multiple of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lie_in_the_header_of_a_large_file(path, landmark, distance, lie, reason):
    data = write_tiny(path)
    with path.open("r+b") as file:
        file.truncate(1 << 30)  # Sparse, where the file system allows.
        file.seek(data.index(landmark) + len(landmark) + distance)
        file.write(lie)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=rf"model\.gguf.*{reason}"):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_random_damage_loads_or_names_the_file(path, model):
    data, generator = write_tiny(path, model=model, scores=[0.5] * 261), random.Random(0)
    end = min(each.offset for each in read_header(path).tensors.values())
    # Most of a header is its vocabulary, so aim at the bytes around names as well.
    places = [at for at in range(end) if b"." in data[max(at - 40, 0) : at]]
    errors = []
    for _ in range(400):
        damaged = bytearray(data)
        for _ in range(generator.randint(1, 2)):
            at = generator.choice(generator.choice([places, range(end)]))
            damaged[at] = generator.choice([0, 1, 2, 6, 8, 255, generator.randrange(256)])
        path.write_bytes(damaged)
        try:
            read_all(path)
        except BrazeError as error:
            errors.append(str(error))
    assert all(str(path) in error for error in errors)
    assert 100 < len(errors) < 400
