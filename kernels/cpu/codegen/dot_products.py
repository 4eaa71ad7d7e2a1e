"""Each CPU's exact integer dot product of 8-bit levels and 8-bit inputs.

Each 32-bit lane of a register holds a quad: four levels of one row. An input's quad is broadcast to
every lane. Inputs range from -127 to 127.
"""

from llvmlite import ir

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I16, I32, Value

MAX_INPUT = 127


class DotProduct:
    """The portable implementation, in generic vector arithmetic."""

    offset = 0  # added to each level, if the instruction requires unsigned operands
    max_run_quads = 8  # quads that one sum can accumulate before it must be widened
    operand_count = 1  # registers per quad of levels

    def prepare_operands(self, levels: Value) -> list[Value]:
        """Convert `levels` to `operand_count` registers, which any number of inputs reuse."""
        return [levels]

    def compute_correction(self, pairs: Value) -> Value:
        """Return the int32 that cancels `offset`, from the input sums of bytes 0-1 and 2-3."""
        wide = pairs.cast("sext", I32)
        return (wide[0] + wide[1]) * -self.offset

    def accumulate(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        products = operands[0].cast("sext", I16) * inputs.cast("sext", I16)
        for byte in range(4):
            total += products.shuffle(range(byte, products.type.count, 4)).cast("sext", I32)
        return total

    def widen_sums(self, total: Value) -> Value:
        return total


def _multiply_add_bytes(unsigned: Value, signed: Value) -> Value:
    name = "avx512.pmaddubs.w.512" if unsigned.type.count == 64 else "avx2.pmadd.ub.sw"
    return v.call(f"llvm.x86.{name}", ir.VectorType(I16, signed.type.count // 2), unsigned, signed)


def _multiply_add_words(pairs: Value, factor: int = 1) -> Value:
    name = "avx512.pmaddw.d.512" if pairs.type.count == 32 else "avx2.pmadd.wd"
    sums = ir.VectorType(I32, pairs.type.count // 2)
    return v.call(f"llvm.x86.{name}", sums, pairs, pairs.coerce(factor))


def _apply_signs(values: Value, signs: Value) -> Value:
    """Negate the bytes of `values` where `signs` is negative. Where it is zero, they may be 0."""
    if values.type.count == 64:  # AVX-512 has a masked subtraction instead of `vpsignb`
        return v.select(signs < 0, values.coerce(0) - values, values)
    return v.call("llvm.x86.avx2.psign.b", values.type, values, signs)


class Avx2Int16Dot(DotProduct):
    """AVX2, for small levels. Sums stay in 16 bits, where intermediate values may wrap."""

    def __init__(self, min_level: int, max_level: int) -> None:
        self.offset = -min_level
        max_quads = (2**15 - 1) // (2 * MAX_INPUT * max(-min_level, max_level))
        self.max_run_quads = min(1 << max_quads.bit_length() - 1, DotProduct.max_run_quads)

    @staticmethod
    def supports_range(min_level: int, max_level: int) -> bool:
        """Return whether two products fit in 16 bits, beyond which the instruction saturates."""
        return 2 * MAX_INPUT * (max_level - min_level) < 2**15

    def compute_correction(self, pairs: Value) -> Value:
        return (pairs * -self.offset).view(I32)[0]

    def accumulate(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        return (total.view(I16) + _multiply_add_bytes(operands[0], inputs)).view(I32)

    def widen_sums(self, total: Value) -> Value:
        return _multiply_add_words(total.view(I16))


class Avx2SignedDot(DotProduct):
    """AVX2, for any levels. With the sign moved to the input, two products fit in 16 bits."""

    operand_count = 2

    def prepare_operands(self, levels: Value) -> list[Value]:
        return [_apply_signs(levels, levels), levels]

    def accumulate(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        magnitudes, signs = operands
        signed = _apply_signs(inputs, signs)
        return total + _multiply_add_words(_multiply_add_bytes(magnitudes, signed))


class VnniDot(DotProduct):
    def __init__(self, min_level: int) -> None:
        self.offset = -min_level

    def accumulate(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * inputs.type.count}"
        return v.call(name, total.type, total, operands[0], inputs)


class NeonSdot(DotProduct):
    def __init__(self, min_level: int, max_level: int) -> None:
        # Codes are then their own levels, which saves an instruction for each quad.
        self.offset = -min_level if max_level - min_level < 128 else 0

    def accumulate(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        return v.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, operands[0], inputs)


class NeonWideningDot(DotProduct):
    """For ARM cores without a dot product instruction."""

    def accumulate(self, total: Value, operands: list[Value], inputs: Value) -> Value:
        halves = zip(v.split(operands[0], 2), v.split(inputs, 2), strict=True)
        low, high = (a.cast("sext", I16) * b.cast("sext", I16) for a, b in halves)
        pairs = v.call("llvm.aarch64.neon.addp.v8i16", low.type, low, high)
        return total + v.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", total.type, pairs)
