"""All that differs between CPUs: the register width, tile sizes and a few instructions."""

from collections.abc import Iterator

from llvmlite import ir

from flashstream.kernels.cpu.codegen import crc_tables, dot_products
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I8, I32, I64, Value


class Target:
    """Any CPU that LLVM supports, in generic vector arithmetic."""

    lanes = 4  # 32-bit lanes per register
    tile_bands = 1  # bands per tile of quantised weights, whose sums stay in registers
    tile_tokens = 2
    min_paired_tokens = 0  # from which a gemm uses `multiply_pairs`; 0 if the target lacks it
    float_tile = (2, 2)  # weight vectors of 16 floats, and tokens
    accumulator_count = 12  # registers available for attention's sums
    implied_features = ""  # those that every such CPU has, and that LLVM may not list

    def choose_dot_product(self, min_level: int, max_level: int) -> dot_products.DotProduct:
        """Return the fastest dot product that is exact from `min_level` to `max_level`."""
        return dot_products.DotProduct()

    def lookup_levels(self, levels: Value, codes: Value) -> Value:
        """Replace each 4-bit code by its level. `levels` repeats every 16 bytes."""
        result = codes.coerce(0)
        for code in range(16):
            result += codes.equals(code).cast("sext", I8) & levels[code]
        return result

    def pin_value(self, value: Value) -> Value:
        """Force `value` to be computed here. LLVM would defer a chain of sums, and spill
        its terms.
        """
        return value

    def pin_address(self, address: Value) -> Value:
        """Make `address` the base register of the loads and stores at constant offsets from it."""
        return address

    def broadcast_words(self, address: Value, count: int) -> Iterator[Value]:
        """Yield `count` int32 from `address`, each in every lane. `count` is a multiple of 4."""
        for index in range(count):
            yield v.broadcast(v.load(I32, address + 4 * index), self.lanes)

    def multiply_pairs(self, total: Value, inputs: Value, levels: Value) -> Value:
        """Add int8 `inputs` [token, 8] times `levels` [row, 8] to int32 `total` [token, row]."""
        raise NotImplementedError

    def pause(self) -> None:
        """Emit the spin-wait hint."""

    def crc32c(self, crc: Value, word: Value) -> Value:
        """Update `crc` with the eight bytes of `word`. Both are int64."""
        return crc_tables.update_crc(crc, word)


def _pin_to_register(value: Value, constraint: str) -> Value:
    signature = ir.FunctionType(value.type, [value.type])
    return Value(
        v.get_builder().asm(signature, "", f"={constraint},0", [value.ir], side_effect=True)
    )


class X86Crc(Target):
    implied_features = "+crc32"

    def pause(self) -> None:
        v.call("llvm.x86.sse2.pause", ir.VoidType())

    def crc32c(self, crc: Value, word: Value) -> Value:
        return v.call("llvm.x86.sse42.crc32.64.64", I64, crc, word)


class Avx2(X86Crc):
    lanes = 8
    tile_tokens = 4

    def choose_dot_product(self, min_level: int, max_level: int) -> dot_products.DotProduct:
        if dot_products.Avx2Int16Dot.supports_range(min_level, max_level):
            return dot_products.Avx2Int16Dot(min_level, max_level)
        return dot_products.Avx2SignedDot()

    def lookup_levels(self, levels: Value, codes: Value) -> Value:
        return v.call("llvm.x86.avx2.pshuf.b", codes.type, levels, codes)

    def pin_value(self, value: Value) -> Value:
        return _pin_to_register(value, "v")


class AvxVnni(Avx2):
    tile_tokens = 6

    def choose_dot_product(self, min_level: int, max_level: int) -> dot_products.DotProduct:
        return dot_products.VnniDot(min_level)


class Avx512(Avx2):
    lanes = 16
    tile_bands = 2
    tile_tokens = 6
    float_tile = (4, 3)
    accumulator_count = 24

    def lookup_levels(self, levels: Value, codes: Value) -> Value:
        return v.call("llvm.x86.avx512.pshuf.b.512", codes.type, levels, codes)


class Avx512Vnni(AvxVnni, Avx512):
    """AVX-VNNI's dot product, in AVX-512's registers."""


class Neon(Target):
    accumulator_count = 24

    def choose_dot_product(self, min_level: int, max_level: int) -> dot_products.DotProduct:
        return dot_products.NeonWideningDot()

    def lookup_levels(self, levels: Value, codes: Value) -> Value:
        return v.call("llvm.aarch64.neon.tbl1.v16i8", codes.type, levels, codes)

    def pin_value(self, value: Value) -> Value:
        return _pin_to_register(value, "w")

    def pin_address(self, address: Value) -> Value:
        """LLVM would choose a base that needs negative offsets, and compute each address."""
        return _pin_to_register(address, "r")

    def pause(self) -> None:
        """Emit `isb`, which takes tens of cycles. `yield` does nothing on a
        single-threaded core.
        """
        v.call("llvm.aarch64.isb", ir.VoidType(), Value(I32(15)))


class NeonCrc(Neon):
    implied_features = "+crc"

    def crc32c(self, crc: Value, word: Value) -> Value:
        return v.call("llvm.aarch64.crc32cx", I32, crc.cast("trunc", I32), word).cast("zext", I64)


class NeonDot(NeonCrc):
    tile_tokens = 3

    def choose_dot_product(self, min_level: int, max_level: int) -> dot_products.DotProduct:
        return dot_products.NeonSdot(min_level, max_level)

    def broadcast_words(self, address: Value, count: int) -> Iterator[Value]:
        """Load four words at once. `sdot` selects a lane itself, so the broadcast is free."""
        for start in range(0, count, self.lanes):
            words = v.load(ir.VectorType(I32, self.lanes), address + 4 * start)
            yield from (words.shuffle([lane] * self.lanes) for lane in range(self.lanes))


class NeonI8mm(NeonDot):
    min_paired_tokens = 10  # fewer save less than the copy of the panel costs

    def multiply_pairs(self, total: Value, inputs: Value, levels: Value) -> Value:
        return v.call("llvm.aarch64.neon.smmla.v4i32.v16i8", total.type, total, inputs, levels)


# Up to the M4 and the Snapdragon X Elite, `smmla` has half the issue rate of `sdot`, so it only
# adds shuffles. LLVM may name either "generic" in a virtual machine.
_SLOW_SMMLA_CPUS = ("apple", "oryon", "generic")


def choose_target(triple: str, cpu: str, features: str) -> Target:
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        if {"dotprod", "i8mm"} <= enabled and not cpu.startswith(_SLOW_SMMLA_CPUS):
            return NeonI8mm()
        if "dotprod" in enabled:
            return NeonDot()
        return NeonCrc() if "crc" in enabled else Neon()
    if {"avx512vnni", "avx512bw"} <= enabled:
        return Avx512Vnni()
    if "avxvnni" in enabled:
        return AvxVnni()
    if "avx512bw" in enabled:
        return Avx512()
    if "avx2" in enabled:
        return Avx2()
    return X86Crc() if "crc32" in enabled else Target()
