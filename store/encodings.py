"""One descriptor for each weight encoding. docs/store-format.md specifies the bytes.

Code that handles weights reads these descriptors, and never compares an encoding's name. Upper-case
names are GGUF types, whose blocks have GGUF's layout unless a comment says otherwise.
"""

from typing import Any

import numpy as np

from flashstream.store.bitfields import (
    BitPositions,
    join_fields,
    make_packed,
    make_planes,
    make_strided,
)
from flashstream.store.descriptors import (
    WORD,
    BlockFormat,
    CodeGrid,
    Encoding,
    Factor,
    FloatFormat,
    Packing,
    ScaleSearch,
    Scaling,
)

# Denser near zero, where most weights are.
_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's values


def _make_factor(byte: int, steps: BitPositions | None = None, **options: Any) -> Factor:
    """Return a factor whose float16 is at offset `byte`."""
    return Factor(make_packed(byte, 16), steps, **options)


def _make_scale(word_count: int, steps: BitPositions | None = None, **options: Any) -> Scaling:
    """Describe a block of a float16 scale followed by `word_count` words."""
    return Scaling((2, *[WORD] * word_count), _make_factor(0, steps, **options))


def _make_scale_and_bias(word_count: int) -> Scaling:
    return Scaling((2, 2, *[WORD] * word_count), _make_factor(0), _make_factor(2))


def _make_k_steps(byte: int, nibble: int) -> BitPositions:
    """Locate eight 6-bit steps: four in the low bits of 4 bytes, and four in two fields each."""
    low_bits = make_strided(12, 4, (4, 8), bit=4 * nibble)
    high_bits = make_strided(byte, 2, (4, 8), bit=6)
    return np.vstack([make_strided(byte, 6, (4, 8)), join_fields(low_bits, high_bits)])


def _make_k_scaling(word_count: int) -> Scaling:
    bias = _make_factor(2, _make_k_steps(8, 1), coefficient=-1)
    return Scaling((2, 2, *[WORD] * word_count), _make_factor(0, _make_k_steps(4, 0)), bias)


def _mirror_levels(*magnitudes: int) -> tuple[int, ...]:
    return (*(-size for size in reversed(magnitudes)), *magnitudes)


def _make_q6_codes() -> BitPositions:
    """Locate 16 codes per 3 words: 12 in the top 6 bits of each byte, and 4 in the low 2 bits."""
    high_codes = make_strided(2, 6, (2, 96), (12, 8), bit=2).reshape(2, 12, 6)
    word_codes = (make_strided(2 + WORD * word, 2, (2, 96), (4, 8)) for word in (2, 1, 0))
    low_codes = join_fields(*word_codes)
    return np.concatenate([high_codes, low_codes.reshape(2, 4, 6)], 1).reshape(32, 6)


_IQ2_LEVELS = _mirror_levels(8, 25, 43)
_IQ1_S_STEPS = make_strided(34, 3, (8, 16), bit=12)
_IQ1_S_SIGNS = make_strided(34, 1, (8, 16), bit=15)
_IQ3_XXS_LEVELS = _mirror_levels(4, 12, 20, 28, 36, 44, 52, 62)
_Q3_K_STEPS = join_fields(make_planes(96, 4, 16, 8), make_planes(104, 2, 16, 4))

_NATIVE_FORMATS = {
    "q8": BlockFormat(_make_scale(8), make_packed(2, 8, 32), signed=True),
    "q6": BlockFormat(_make_scale(6, coefficient=4), _make_q6_codes(), signed=True),
    "q4": BlockFormat(_make_scale(4), make_planes(2, 4, 32, run=4), levels=_NONLINEAR_LEVELS),
    "q2": BlockFormat(_make_scale(2), make_planes(2, 2, 32, run=4), levels=(-127, -42, 30, 108)),
    "q4z": BlockFormat(  # only stores of format 2 have it
        Scaling(
            (2, 1, *[WORD] * 4), _make_factor(0), _make_factor(0, make_packed(2, 8), signed=True)
        ),
        make_planes(3, 4, 32, run=4),
        levels=tuple(range(-120, 121, 16)),
    ),
}
_SEARCHES = {
    "q6": ScaleSearch((-131, -128, -126, -124, -121, 122, 124), importance_floor=0.15),
    "q4": ScaleSearch((-134, -127, -120, -112, 107, 113, 120), importance_floor=0.15),
    "q2": ScaleSearch((-190, -160, -127, 115, 140, 170), importance_floor=1.0),
}

_GGUF_FORMATS = {
    "Q4_0": BlockFormat(_make_scale(4), make_planes(2, 4, 32, run=16), offset=-8),
    "Q4_1": BlockFormat(_make_scale_and_bias(4), make_planes(4, 4, 32, run=16)),
    "Q5_0": BlockFormat(
        _make_scale(5),
        join_fields(make_planes(6, 4, 32, run=16), make_packed(2, 1, 32)),
        offset=-16,
    ),
    "Q5_1": BlockFormat(
        _make_scale_and_bias(5), join_fields(make_planes(8, 4, 32, run=16), make_packed(4, 1, 32))
    ),
    "Q2_K": BlockFormat(
        Scaling(
            (*[WORD] * 20, 2, 2),
            _make_factor(80, make_strided(0, 4, (16, 8))),
            _make_factor(82, make_strided(0, 4, (16, 8), bit=4), coefficient=-1),
        ),
        make_planes(16, 2, 256, run=32),
    ),
    "Q3_K": BlockFormat(
        Scaling((*[WORD] * 27, 2), _make_factor(108, _Q3_K_STEPS, offset=-32)),
        join_fields(make_planes(32, 2, 256, run=32), make_planes(0, 1, 256, run=32)),
        offset=-4,
    ),
    "Q4_K": BlockFormat(_make_k_scaling(35), make_planes(16, 4, 256, run=32)),
    "Q5_K": BlockFormat(
        _make_k_scaling(43),
        join_fields(make_planes(48, 4, 256, run=32), make_planes(16, 1, 256, run=32)),
    ),
    "Q6_K": BlockFormat(
        Scaling((*[WORD] * 52, 2), _make_factor(208, make_packed(192, 8, 16), signed=True)),
        join_fields(make_planes(0, 4, 256, run=64), make_planes(128, 2, 256, run=32)),
        offset=-32,
    ),
    "IQ1_S": BlockFormat(
        Scaling(
            (2, *[WORD] * 12),
            _make_factor(0, _IQ1_S_STEPS, offset=0.5, coefficient=2),
            _make_factor(0, _IQ1_S_STEPS, offset=0.5, coefficient=0.25, signs=_IQ1_S_SIGNS),
        ),
        join_fields(make_packed(2, 8, 32), make_strided(34, 3, (8, 16), (4, 3))),
        grid=CodeGrid("IQ1_S", 8, (-1, 0, 1)),
    ),
    "IQ1_M": BlockFormat(
        Scaling(
            (WORD,) * 14,
            Factor(
                make_strided(48, 4, (4, 16), bit=12).reshape(1, 16),
                make_strided(48, 3, (4, 16), (4, 3)),
                offset=0.5,
                coefficient=0.25,
            ),
        ),
        join_fields(make_packed(0, 8, 32), make_packed(32, 4, 32)),
        grid=CodeGrid("IQ1_M", 8, _mirror_levels(1, 7, 9)),
    ),
    "IQ2_XXS": BlockFormat(
        _make_scale(16, make_strided(6, 4, (8, 64), bit=28), offset=0.5, coefficient=0.25),
        make_strided(2, 8, (8, 64), (4, 8)),
        grid=CodeGrid("IQ2_XXS", 8, _IQ2_LEVELS, signs=make_strided(6, 7, (8, 64), (4, 7))),
    ),
    "IQ2_XS": BlockFormat(
        _make_scale(18, make_packed(66, 4, 16), offset=0.5, coefficient=0.25),
        make_strided(2, 9, (32, 16)),
        grid=CodeGrid("IQ2_XS", 8, _IQ2_LEVELS, signs=make_strided(2, 7, (32, 16), bit=9)),
    ),
    "IQ2_S": BlockFormat(
        _make_scale(20, make_packed(74, 4, 16), offset=0.5, coefficient=0.25),
        join_fields(make_packed(2, 8, 32), make_packed(66, 2, 32)),
        grid=CodeGrid("IQ2_S", 8, _IQ2_LEVELS, signs=make_packed(34, 8, 32)),
    ),
    "IQ3_XXS": BlockFormat(
        _make_scale(24, make_strided(66, 4, (8, 32), bit=28), offset=0.5, coefficient=0.5),
        make_packed(2, 8, 64),
        grid=CodeGrid("IQ3_XXS", 4, _IQ3_XXS_LEVELS, signs=make_strided(66, 7, (8, 32), (4, 7))),
    ),
    "IQ3_S": BlockFormat(
        _make_scale(27, make_packed(106, 4, 8), offset=0.5, coefficient=2),
        join_fields(make_packed(2, 8, 64), make_packed(66, 1, 64)),
        grid=CodeGrid("IQ3_S", 4, _mirror_levels(*range(1, 16, 2)), signs=make_packed(74, 8, 32)),
    ),
    "IQ4_NL": BlockFormat(_make_scale(4), make_planes(2, 4, 32, run=16), levels=_NONLINEAR_LEVELS),
    "IQ4_XS": BlockFormat(
        Scaling(
            (2, 2, *[WORD] * 33),
            _make_factor(0, join_fields(make_packed(4, 4, 8), make_packed(2, 2, 8)), offset=-32),
        ),
        make_planes(8, 4, 256, run=16),
        levels=_NONLINEAR_LEVELS,
    ),
    "MXFP4": BlockFormat(
        Scaling(
            (1, *[WORD] * 4),
            Factor(make_packed(0, 8), coefficient=0.5, float_format=FloatFormat.E8M0),
        ),
        make_planes(1, 4, 32, run=16),
        levels=_FP4_LEVELS,
    ),
    "NVFP4": BlockFormat(
        Scaling(
            (WORD,) * 9,
            Factor(make_packed(0, 8, 4), coefficient=0.5, float_format=FloatFormat.UE4M3),
        ),
        make_planes(4, 4, 64, run=8),
        levels=_FP4_LEVELS,
    ),
    "TQ2_0": BlockFormat(
        Scaling((*[WORD] * 16, 2), _make_factor(64)), make_planes(0, 2, 256, run=32), offset=-1
    ),
    # GGUF packs consecutive codes into a byte. In planes, one shift and mask extract four.
    "Q1_0": BlockFormat(_make_scale(4), make_planes(2, 1, 128, run=WORD), levels=(-1, 1)),
    "Q2_0": BlockFormat(_make_scale(4), make_planes(2, 2, 64, run=WORD), offset=-1),
    # A checkpoint has no blocks, and stores the scales in a separate tensor.
    "F8_E4M3": BlockFormat(
        Scaling((WORD,) * 33, Factor(make_packed(0, 32), float_format=FloatFormat.SINGLE)),
        make_packed(WORD, 8, 128),
        has_float_levels=True,
    ),
}

# Four blocks of NVFP4, and then the scale that a GGUF file has for the whole tensor.
SCALED_NVFP4 = "NVFP4_S"
_SCALED_NVFP4 = BlockFormat(
    Scaling(
        (WORD,) * 37,
        Factor(
            make_strided(0, 8, (4, 288), (4, 8)),
            coefficient=0.5,
            float_format=FloatFormat.UE4M3,
            multiplier=make_packed(144, 16, 2),
        ),
    ),
    np.vstack([_GGUF_FORMATS["NVFP4"].codes + 288 * block for block in range(4)]),
    levels=_FP4_LEVELS,
)

_BLOCK_FORMATS = _NATIVE_FORMATS | _GGUF_FORMATS | {SCALED_NVFP4: _SCALED_NVFP4}
_DESCRIPTORS = (
    Encoding("bytes", 8, Packing.RAW),
    Encoding("f32", 32, Packing.FLOAT),
    Encoding("f16", 16, Packing.FLOAT),
    Encoding("bf16", 16, Packing.BFLOAT),
    *(
        Encoding(name, blocks.column_bits, Packing.BLOCKS, blocks, _SEARCHES.get(name))
        for name, blocks in _BLOCK_FORMATS.items()
    ),
)
ENCODINGS = {encoding.name: encoding for encoding in _DESCRIPTORS}
GGUF_ENCODINGS = {"Q8_0": ENCODINGS["q8"], **{name: ENCODINGS[name] for name in _GGUF_FORMATS}}


def get_block_format(name: str) -> BlockFormat:
    return _BLOCK_FORMATS[name]
