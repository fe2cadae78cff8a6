"""Packing codes of 1 to 8 bits, in the one order that stored weights and every backend share.

A run of 32 codes takes one int32 for each bit of a code. Each field of the codes (see
`WeightFormat.fields`) takes as many of those words as it has bits: with `n` bits, its bytes hold
the first `4n` codes in their lowest bits, the next `4n` above those, and so on. So a shift and a
mask turn any word into four consecutive codes, one a byte, which is what dot products read.

The arithmetic here is on words [place in a block, blocks], since PyTorch is quick only along a
long last dimension.
"""

import torch
from torch import Tensor

from braze.backends.base.formats import RUN, WeightFormat

EACH_BYTE = 0x01010101
"""Times a byte, this repeats it through a word."""


def pack_codes(codes: Tensor, format: WeightFormat) -> Tensor:
    """uint8 `codes` [rows, columns], in whole runs, as bytes [rows, columns * bits / 8]."""
    if format.bits == 8:
        return codes
    rows, columns = codes.shape
    packed = pack_words(to_words(codes.reshape(-1, RUN)), format)
    return to_bytes(packed).view(rows, columns * format.bits // 8)


def unpack_codes(packed: Tensor, format: WeightFormat) -> Tensor:
    """The inverse of `pack_codes`."""
    if format.bits == 8:
        return packed
    words = to_words(packed.reshape(-1, 4 * format.bits))
    codes = words.new_zeros((RUN // 4, words.shape[1]))
    for low, size in format.fields:
        codes |= split_fields(words[low : low + size], size, 4 * size) << low
    return to_bytes(codes).view(len(packed), packed.shape[1] * 8 // format.bits)


def to_words(blocks: Tensor) -> Tensor:
    """Bytes [blocks, 4n] as int32 [n, blocks]."""
    return as_dtype(blocks, torch.int32).T.contiguous()


def to_bytes(words: Tensor) -> Tensor:
    """The inverse of `to_words`."""
    return as_dtype(words.T, torch.uint8)


def as_dtype(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row as another dtype: a view if they are dense and aligned."""
    shape = len(rows), rows.shape[1] * rows.element_size() // dtype.itemsize
    if not rows.numel():
        return rows.new_empty(shape, dtype=dtype)
    flat = rows.contiguous().view(-1)
    is_aligned = flat.storage_offset() * flat.element_size() % dtype.itemsize == 0
    return (flat if is_aligned else flat.clone()).view(dtype).view(shape)


def split_fields(words: Tensor, bits: int, span: int) -> Tensor:
    """A byte for each field: the lowest `bits` bits of `span` bytes, then their next, and so on."""
    count, blocks = words.shape
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=words.device)[:, None, None]
    fields = words.view(count * 4 // span, 1, span // 4, blocks) >> shifts
    return fields.bitwise_and_(((1 << bits) - 1) * EACH_BYTE).flatten(0, 2)


def pack_words(codes: Tensor, format: WeightFormat) -> Tensor:
    """Pack words that hold four codes each."""
    runs = codes.view(len(codes) * 4 // RUN, RUN // 4, codes.shape[1])
    packed = runs.new_zeros((len(runs), format.bits, codes.shape[1]))
    for low, size in format.fields:
        field = runs if size == format.bits else runs >> low & ((1 << size) - 1) * EACH_BYTE
        for layer in range(8 // size):
            packed[:, low : low + size] |= (
                field[:, layer * size : (layer + 1) * size] << layer * size
            )
    return packed.flatten(0, 1)


def pack_subscales(values: Tensor, format: WeightFormat) -> Tensor:
    """Integers [count, blocks] as int32 [blocks, words]: a string of bits, from the lowest up."""
    words, shifts = _subscale_places(format, len(values), values.device)
    fields = (values.long() & (1 << format.subscale_bits) - 1) << shifts
    pairs = fields.new_zeros((format.subscale_words, values.shape[1])).index_add_(0, words, fields)
    pairs[1:] |= pairs[:-1] >> 32
    return pairs.T.to(torch.int32)


def unpack_subscales(packed: Tensor, format: WeightFormat) -> Tensor:
    """From int32 [..., words], the subscales [..., count] and then those of any minimum."""
    bits, count = format.subscale_bits, format.subgroups * (1 + (format.offset is not None))
    words, shifts = _subscale_places(format, count, packed.device)
    pairs = packed.long() & 0xFFFFFFFF
    pairs[..., :-1] |= pairs[..., 1:] << 32
    values = pairs[..., words] >> shifts[:, 0] & (1 << bits) - 1
    return values if format.offset else values - (values >> bits - 1 << bits)


def _subscale_places(
    format: WeightFormat, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    starts = torch.arange(count, device=device) * format.subscale_bits
    return starts // 32, starts[:, None] % 32
