"""The layout of weights in a chunk. docs/store-format.md specifies the bytes."""

from dataclasses import astuple, dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import accumulate
from typing import Any

from flashstream.store.bitfields import BitPositions, join_fields, make_planes
from flashstream.store.descriptors import GROUP, BlockFormat, Encoding
from flashstream.store.encodings import ENCODINGS, get_block_format
from flashstream.store.roles import TableKey, TableRole

MIN_GROUP = 16  # of inputs that share a scale
BAND = 16  # rows that are interleaved, so that each lane of a vector register has one
LANES = 16  # floats in the widest register, to which tensors are padded
STRIPE = 128  # columns are padded to this many outputs
SECTOR = 512
PAGE = 4096
CRC_BYTES = 4
CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes followed by their own CRC-32C
GATE = "gate"  # the matrix of gate rows, if their encoding differs from that of the up rows
# The manifest's key for each field of `Matrix`, in order. Released stores depend on these.
_MATRIX_KEYS = (
    *("encoding", "count", "length", "per_chunk", "by_columns"),
    *("offset", "levels", "order", "block_rows"),
)


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def get_even_split_size(total: int, max_size: int) -> int:
    """Return the part size that splits `total` evenly into the fewest parts up to `max_size`."""
    return ceil_div(total, ceil_div(total, max_size))


def get_plane_spans(bits: int, count: int) -> list[tuple[int, int, int]]:
    """Split `count` codes of `bits` bits into planes that are 8, 4, 2 or 1 bits wide.

    Return each plane's byte offset, its width, and the shift of its bits within a code.
    """
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    shifts = zip(accumulate(widths, initial=0), widths, strict=False)
    return [(count * shift // 8, width, shift) for shift, width in shifts]


def make_code_planes(bits: int, count: int, run: int = 0) -> BitPositions:
    """Locate the codes of `get_plane_spans`. If `run` is 0, each plane is a single run."""
    spans = get_plane_spans(bits, count)
    planes = (make_planes(byte, size, count, run or count * size // 8) for byte, size, _ in spans)
    return join_fields(*planes)


def make_stripe_bits(bits: int) -> BitPositions:
    return make_code_planes(bits, STRIPE)


class BlockOrder(StrEnum):
    """How the blocks of quantised rows are arranged."""

    PLAIN = "plain"  # block after block and row after row, as in a GGUF file
    BANDS = "bands"  # each element of a block, for BAND rows in turn
    LINES = "lines"  # each word of a block, for LANES blocks of one row in turn: formats 1 and 2

    @classmethod
    def select(cls, encoding: str, vectors_per_chunk: int) -> "BlockOrder":
        use_bands = ENCODINGS[encoding].has_integer_levels and vectors_per_chunk % BAND == 0
        return cls.BANDS if use_bands else cls.PLAIN


@dataclass(frozen=True)
class Matrix:
    """The encoding and position of a matrix, which starts at `offset` in each of a table's chunks.

    A vector is a row (the weights of one output) or, if `by_columns`, a column (those of one
    input).
    """

    encoding: str
    vector_count: int
    vector_length: int
    vectors_per_chunk: int
    by_columns: bool = False
    offset: int = 0
    levels: tuple[int, ...] = ()
    order: BlockOrder = BlockOrder.PLAIN
    block_rows: int = 0  # if not 0, the height of each block of a block-diagonal matrix

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Matrix":
        has_lines = ENCODINGS[fields["encoding"]].block_format and not fields["by_columns"]
        order = BlockOrder(fields.get("order", BlockOrder.LINES if has_lines else BlockOrder.PLAIN))
        values = {"block_rows": 0, **fields, "levels": tuple(fields["levels"]), "order": order}
        if unknown_keys := values.keys() - _MATRIX_KEYS:
            raise ValueError(f"a matrix has the unknown keys {sorted(unknown_keys)}")
        return cls(*(values[key] for key in _MATRIX_KEYS))

    def to_fields(self) -> dict[str, Any]:
        return dict(zip(_MATRIX_KEYS, astuple(self), strict=True))

    @property
    def descriptor(self) -> Encoding:
        return ENCODINGS[self.encoding]

    @property
    def is_quantized(self) -> bool:
        return self.descriptor.block_format is not None

    @property
    def block_format(self) -> BlockFormat:
        return get_block_format(self.encoding)

    @property
    def block_weights(self) -> int:
        """The number of inputs per block. They share scale bytes, so they cannot be separated."""
        return self.block_format.weight_count if self.is_quantized else GROUP

    @property
    def has_side_scales(self) -> bool:
        return self.by_columns and self.is_quantized

    @property
    def padded_length(self) -> int:
        return round_up(self.vector_length, STRIPE if self.by_columns else self.block_weights)

    @cached_property
    def vector_bytes(self) -> int:
        if self.by_columns or not self.is_quantized:
            return self.padded_length * self.descriptor.bits // 8
        nbytes = self.padded_length // self.block_format.weight_count * self.block_format.nbytes
        return round_up(nbytes, 2) if self.order is BlockOrder.LINES else nbytes

    @property
    def end(self) -> int:
        return self.offset + self.vectors_per_chunk * self.vector_bytes


@dataclass(frozen=True)
class Table:
    """One Zarr array of bytes, with a row and an inner chunk for each bundle."""

    key: TableKey
    matrices: dict[str, Matrix]
    shuffle_window: int = 0  # if not 0, chunks are permuted within windows of this size
    alignment: int = SECTOR  # of each chunk in its file

    @classmethod
    def from_matrices(cls, key: TableKey, matrices: dict[str, Matrix]) -> "Table":
        """Lay out `matrices` consecutively in a chunk, each aligned to a cache line."""
        located, offset = {}, 0
        for name, matrix in matrices.items():
            located[name] = replace(matrix, offset=offset)
            offset = round_up(located[name].end, 64)
        return cls(key, located, alignment=PAGE if key.role is TableRole.EXPERTS else SECTOR)

    @classmethod
    def for_bytes(cls, key: TableKey, name: str, nbytes: int, chunk_count: int = 1) -> "Table":
        """Return a table whose one matrix, `name`, has `nbytes` of raw data per chunk."""
        return cls(key, {name: Matrix("bytes", chunk_count, nbytes, 1)})

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Table":
        matrices = {name: Matrix.from_fields(entry) for name, entry in fields["matrices"].items()}
        alignment = fields.get("alignment", SECTOR)
        return cls(TableKey.parse(fields["name"]), matrices, fields["shuffled"], alignment)

    def to_fields(self) -> dict[str, Any]:
        matrices = {name: matrix.to_fields() for name, matrix in self.matrices.items()}
        layout = {"shuffled": self.shuffle_window, "alignment": self.alignment}
        return {"name": self.name, "matrices": matrices, **layout}

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def role(self) -> TableRole:
        return self.key.role

    @property
    def layer(self) -> int | None:
        return self.key.layer

    @cached_property
    def chunk_count(self) -> int:
        return max(ceil_div(m.vector_count, m.vectors_per_chunk) for m in self.matrices.values())

    @cached_property
    def chunk_bytes(self) -> int:
        """The stride of chunks on disk, including padding and checksum."""
        return round_up(max(m.end for m in self.matrices.values()) + CRC_BYTES, self.alignment)

    @property
    def nbytes(self) -> int:
        return self.chunk_count * self.chunk_bytes

    @property
    def order_table(self) -> "Table":
        """The table that maps each neuron of a shuffled table to its row, as
        little-endian int32.
        """
        key = self.key._replace(role=TableRole.FFN_ORDER)
        return Table.for_bytes(key, "rows", 4 * self.chunk_count)

    @property
    def gate(self) -> Matrix:
        """The matrix of an FFN table that has each neuron's first row."""
        return self.matrices.get(GATE, self.matrices["up"])

    @cached_property
    def block_chunks(self) -> int:
        """The number of neurons of an FFN table that share a chunk of the side table."""
        return max((m.block_weights for m in self.matrices.values() if m.by_columns), default=GROUP)

    @cached_property
    def scale_chunks(self) -> int:
        """The number of neurons of an FFN table that share a scale."""
        down = self.matrices["down"]
        return down.block_format.sub_block_size if down.is_quantized else GROUP

    @cached_property
    def side_scales(self) -> "Table | None":
        """The scales of a quantised column matrix: one chunk for each block of columns."""
        for matrix in self.matrices.values():
            if matrix.has_side_scales:
                nbytes = matrix.padded_length * matrix.block_format.scaling.without_codes.nbytes
                key = self.key._replace(role=TableRole.FFN_SCALES)
                block_count = ceil_div(matrix.vector_count, matrix.block_weights)
                return Table.for_bytes(key, "scales", nbytes, block_count)
        return None
