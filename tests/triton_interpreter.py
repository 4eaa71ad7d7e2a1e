"""Run a launch in Triton's interpreter, with typed arguments and checked addresses."""

import ctypes
import inspect
import itertools
import os
from functools import cache

import numpy as np

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def _add_byte_products(a_type, b_type):
    def compute(a, b, total):
        a, b = (np.ascontiguousarray(x)[..., None] for x in (a, b))
        products = a.view(a_type).astype(np.int32) * b.view(b_type)
        return total + products.sum(-1, dtype=np.int32)

    return compute


def _permute_bytes(a, b, selector):
    pair = a.view(np.uint32).astype(np.uint64) | b.view(np.uint32).astype(np.uint64) << 32
    result = np.zeros(pair.shape, np.uint64)
    for index in range(4):
        nibble = (selector >> 4 * index & 15).astype(np.uint64)
        byte = pair >> 8 * (nibble & 7) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * index
    return result.astype(np.uint32)


def _fma_float16_pairs(*operands):
    a, b, c = (np.ascontiguousarray(x).view(np.float16).astype(np.float64) for x in operands)
    return (a * b + c).astype(np.float16).view(np.int32)


def _load_words(addresses):
    interpreter = _prepare_interpreter()
    interpreter.interpreter_builder.check_addresses(addresses, 4)
    start = int(addresses.min())
    words = (ctypes.c_int32 * ((int(addresses.max()) - start) // 4 + 1)).from_address(start)
    return np.frombuffer(words, np.int32)[(addresses - start) // 4]


# The interpreter runs no inline PTX. These are the equivalents, by a text's first word.
PTX_INSTRUCTIONS = {
    "dp4a.s32.s32": _add_byte_products(np.int8, np.int8),
    "dp4a.u32.s32": _add_byte_products(np.uint8, np.int8),
    "fma.rn.f16x2": _fma_float16_pairs,
    "prefetch.global.L2": lambda addresses: np.zeros(addresses.shape, np.int32),  # never faults
    "prmt.b32": _permute_bytes,
    "ld.global.nc.b32": _load_words,
}


_FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _widen_floats(values):
    """Convert float16, or bfloat16 whose bits are held as uint16, to float32."""
    if values.dtype == np.float16:
        return _FLOAT16_VALUES.take(values.view(np.uint16))
    return (values.astype(np.uint32) << 16).view(np.float32)


def _narrow_to_bfloat16(values):
    """Round to the nearest even, as a GPU does."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


class _Results(list):
    get_result = list.__getitem__


@cache
def _prepare_interpreter():
    """Patch the language once. Triton does so at every call, which takes most of its time."""
    from dataclasses import replace

    from triton.runtime import interpreter
    from triton_fast_paths import install_fast_paths

    from flashstream.kernels.cuda.runtime.pointers import to_pointer

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang(to_pointer.fn)
    interpreter._patch_lang(interpreter.tl.zeros.fn)  # the standard library calls `tl.core`
    interpreter._patch_lang = lambda function: None
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)

    def add_check(name, pointer_index, mask_index):
        def access(*arguments, **options):
            pointers, mask = arguments[pointer_index], arguments[mask_index]
            nbytes = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            builder.check_addresses(pointers.data[mask.data], nbytes)
            return original(*arguments, **options)

        original = getattr(builder, name)
        setattr(builder, name, access)

    add_check("create_masked_load", 0, 1)
    add_check("create_masked_store", 0, 2)
    add_check("create_atomic_rmw", 1, 3)

    def run_ptx(text, constraints, values, types, is_pure, pack):
        compute = PTX_INSTRUCTIONS[text.split()[0]]
        results = compute(*np.broadcast_arrays(*(value.data for value in values)))
        results = results if isinstance(results, tuple) else (results,)
        return _Results(
            interpreter.TensorHandle(data.view(interpreter._get_np_dtype(t.scalar)), t.scalar)
            for data, t in zip(results, types, strict=True)
        )

    def splat(block_type, scalar):
        """Triton's converts the result of a comparison to the type of its operands."""
        data = np.full(block_type.shape, scalar.data.ravel()[0])
        return interpreter.TensorHandle(data, scalar.dtype.scalar)

    def dot(a, b, *arguments, create_dot=builder.create_dot):
        """Triton's multiplies the bits of bfloat16 as integers, and float16 without BLAS."""
        if a.dtype.is_bf16() or a.dtype.is_fp16():
            widened = (_widen_floats(x.data) for x in (a, b))
            a, b = (interpreter.TensorHandle(x, interpreter.tl.float32) for x in widened)
        return create_dot(a, b, *arguments)

    def convert_float(values, source, target, rounding, original=interpreter._convert_float):
        if source.is_bf16() and target.is_fp32():
            return _widen_floats(values)
        if source.is_fp32() and target.is_bf16():
            return _narrow_to_bfloat16(values)
        return original(values, source, target, rounding)

    interpreter._convert_float = convert_float
    builder.create_inline_asm, builder.create_splat, builder.create_dot = run_ptx, splat, dot
    install_fast_paths()
    return interpreter


@cache
def _get_signature(kernel):
    function = kernel.import_function()
    annotations = inspect.get_annotations(function.fn)
    names = [name for name in function.arg_names if name not in kernel.constants]
    return function.rewrite(), {name: annotations[name] for name in names}


def run_launch(launch, check_addresses, random):
    """Run the programs in a random order. `check_addresses` takes addresses and a size."""
    interpreter = _prepare_interpreter()
    function, types = _get_signature(launch.kernel)
    arguments = {}
    for (name, dtype), value in zip(types.items(), launch.arguments, strict=True):
        assert dtype.is_floating() or not isinstance(value, float), f"{name} is {value}"
        data = np.array([value], interpreter._get_np_dtype(dtype))
        arguments[name] = interpreter.tl.tensor(interpreter.TensorHandle(data, dtype), dtype)
    builder, programs = (
        interpreter.interpreter_builder,
        [*itertools.product(*map(range, launch.grid))],
    )
    builder.check_addresses = check_addresses
    builder.set_grid_dim(*launch.grid)
    random.shuffle(programs)
    with np.errstate(all="ignore"):
        for program in programs:
            builder.set_grid_idx(*program)
            function(**arguments, **launch.kernel.constants)
