"""Make Triton's interpreter several times faster, by checking each operation's types only once.

The first call with given types, shapes and constants runs Triton's own code. That gives the type of
the result, and a reference for the NumPy function that serves all later such calls.
"""

import ctypes
from functools import partial

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_TYPE_INDICES = {}
_AddressRange = ctypes.c_uint8 * (1 << 48)  # a view, of which only checked addresses are touched
_builder = interpreter.interpreter_builder


def _divide_toward_zero(a, b):
    return (a - np.fmod(a, b)) // b


ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": _divide_toward_zero, "mod": np.fmod},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal},
    **{"gt": np.greater, "ge": np.greater_equal, "ne": np.not_equal},
}
FUNCTIONS = {
    **{"abs": np.abs, "exp": np.exp, "exp2": np.exp2, "log": np.log, "sqrt": np.sqrt},
    **{"minimum": np.fmin, "maximum": np.fmax, "sigmoid": lambda x: 1 / (1 + np.exp(-x))},
}


def _get_key(tensor):
    """Return a number for the type and the shape of `tensor`."""
    if (key := tensor.__dict__.get("key")) is None:
        description = str(tensor.dtype), str(tensor.shape), tensor.handle.data.dtype
        key = tensor.key = _TYPE_INDICES.setdefault(description, len(_TYPE_INDICES))
    return key


def _describe_constant(value):
    if type(value) is tuple:
        return tuple([x if x is None or type(x) is slice else _describe_constant(x) for x in value])
    if isinstance(value, tl.constexpr):
        return _describe_constant(value.value)
    if isinstance(value, list | tl.tuple):
        return tuple(map(_describe_constant, value))
    return type(value), value if isinstance(value, int | slice) or value is None else str(value)


def _memoize(owner, name, specialize):
    """Replace `owner.name`. `specialize` takes the result's data and the first call's arguments.

    It returns a function from the later arguments, with arrays for tensors, to the result's data;
    or None to keep using Triton's code.
    """
    original, entries, tensor_type = getattr(owner, name), {}, tl.tensor

    def create_entry(result, arguments, options, operands):
        if type(result) is not tensor_type:
            return None
        expected = result.handle.data
        if compute := specialize(expected, *arguments, **options):
            actual = compute(*operands)
            if actual.dtype == expected.dtype and np.array_equal(actual, expected, equal_nan=True):
                _get_key(result)
                return compute, result.__dict__.copy(), result.handle.dtype
        return None

    def call(*arguments, **options):
        options.pop("_semantic", None)
        key, operands = [*options], []
        for value in (*arguments, *options.values()) if options else arguments:
            if type(value) is tl.constexpr:
                value = value.value
            if type(value) is tensor_type:
                key.append(value.__dict__.get("key") or _get_key(value))
                operands.append(value.handle.data)
            else:
                key.append((value,) if type(value) is int else _describe_constant(value))
                operands.append(value)
        if not (entry := entries.get(key := tuple(key))):
            result = original(*arguments, **options)
            if key not in entries:
                entries[key] = create_entry(result, arguments, options, operands)
            return result
        result, handle = object.__new__(tensor_type), object.__new__(interpreter.TensorHandle)
        compute, fields, dtype = entry
        handle.data, handle.dtype, handle.attr = compute(*operands), dtype, {}
        result.__dict__.update(fields)
        result.handle = handle
        return result

    setattr(owner, name, call)


def _unwrap(value):
    return value.value if isinstance(value, tl.constexpr) else value


def _is_pointer(value):
    return isinstance(_unwrap(value), tl.tensor) and _unwrap(value).dtype.is_ptr()


def _apply_as(dtype, function):
    return lambda *operands: function(*[np.asarray(x, dtype) for x in operands])


def _specialize_elementwise(function, expected, *arguments, **options):
    if not options and len(arguments) <= 2 and not any(map(_is_pointer, arguments)):
        return _apply_as(expected.dtype, lambda *x: function(*x).reshape(expected.shape))


def _specialize_operator(name, is_reflected, expected, a, b):
    a, b = map(_unwrap, (b, a) if is_reflected else (a, b))
    function, dtype = (ARITHMETIC | LOGIC | COMPARISONS)[name], expected.dtype
    if _is_pointer(a) and name == "add" and not is_reflected:
        size = max(a.dtype.element_ty.primitive_bitwidth // 8, 1)
        return lambda x, y: x + (np.asarray(y, np.int64) * size).view(np.uint64)
    if _is_pointer(a) or _is_pointer(b) or (dtype == np.bool_ and name in ARITHMETIC):
        return None
    if name in COMPARISONS:
        promoted, _ = interpreter.interpreter_semantic.binary_op_type_checking_impl(a, b)
        dtype = promoted.handle.data.dtype
    if is_reflected:
        return lambda y, x: function(np.asarray(x, dtype), np.asarray(y, dtype))
    return lambda x, y: function(np.asarray(x, dtype), np.asarray(y, dtype))


def _specialize_cast(expected, x, dtype, *rest, bitcast=False, **options):
    if _unwrap(bitcast):
        return lambda x, *_: x.view(expected.dtype)
    if not rest and not options and not x.dtype.is_bf16() and not _unwrap(dtype).is_bf16():
        return lambda x, *_: x.astype(expected.dtype)


def _specialize_where(expected, *arguments):
    convert, shape = partial(np.asarray, dtype=expected.dtype), expected.shape
    return lambda mask, x, y: np.where(mask, convert(x), convert(y)).reshape(shape)


def _specialize_reshape(expected, *arguments, **options):
    return lambda x, *_: x.reshape(expected.shape)


def _specialize_constant(expected, *arguments, **options):
    if not any(isinstance(_unwrap(x), tl.tensor) for x in (*arguments, *options.values())):
        return lambda *_: expected


def _specialize_reduction(function, expected, x, axis=None, *rest, **options):
    axis, dtype, shape = _unwrap(axis), expected.dtype, expected.shape
    if axis is not None and x.handle.data.shape[axis] == 2:  # NumPy reduces short axes slowly
        first, second = ((slice(None),) * axis + (slice(i, i + 1),) for i in range(2))
        return lambda x, *_: function(x[first], x[second], dtype=dtype).reshape(shape)
    return lambda x, *_: function.reduce(x, axis, dtype, keepdims=True).reshape(shape)


def _specialize_fma(expected, a, b, addend):
    if isinstance(addend, float) and addend == 0:
        return lambda a, b, _: a * b + addend
    return lambda a, b, c: (np.multiply(a, b, dtype=np.float64) + c).astype(expected.dtype)


def _specialize_program_id(expected, axis):
    return lambda axis: np.array([_builder.grid_idx[axis]], np.int32)


def _expand(values, dtype, shape):
    if type(values) is np.ndarray and values.shape == shape:
        return np.ascontiguousarray(values, dtype)
    (result := np.empty(shape, dtype))[...] = values
    return result


def _locate_elements(addresses, dtype):
    """Check `addresses`, and return an array over the memory that they span, and their indices."""
    _builder.check_addresses(addresses, dtype.itemsize)
    start = int(addresses.min())
    memory = np.frombuffer(_AddressRange.from_address(start), dtype)
    return memory, (addresses - start).view(np.int64) >> dtype.itemsize.bit_length() - 1


def _specialize_load(expected, *arguments, **options):
    names = [*("pointer", "mask", "other")[: len(arguments)], *options]
    dtype, shape = expected.dtype, expected.shape

    def load(*operands):
        named = dict(zip(names, operands, strict=True))
        mask, other, pointers = named.get("mask"), named.get("other"), operands[0]
        if pointers.shape != shape:
            pointers = _expand(pointers, np.uint64, shape)
        if mask is None:
            memory, indices = _locate_elements(pointers, dtype)
            return memory[indices]
        mask, result = _expand(mask, np.bool_, shape), np.empty(shape, dtype)
        result[...] = 0 if other is None else other
        if (addresses := pointers[mask]).size:
            memory, indices = _locate_elements(addresses, dtype)
            result[mask] = memory[indices]
        return result

    return load


def _replace_store():
    """A store has no result, so it only needs its operands to have the pointers' type and shape."""
    original = tl.store

    def store(pointer, value, mask=None, **options):
        value, mask = _unwrap(value), _unwrap(mask)
        is_tensor = type(value) is tl.tensor and (mask is None or type(mask) is tl.tensor)
        if not is_tensor or value.dtype != pointer.dtype.element_ty:
            return original(pointer, value, mask, **options)
        values, shape = value.handle.data, pointer.handle.data.shape
        masks = np.array([True]) if mask is None else mask.handle.data
        if np.broadcast(pointer.handle.data, values, masks).shape != shape:
            return original(pointer, value, mask, **options)
        masks = _expand(masks, np.bool_, shape)
        if (addresses := pointer.handle.data[masks]).size:
            memory, indices = _locate_elements(addresses, values.dtype)
            memory[indices] = _expand(values, values.dtype, shape)[masks]

    tl.store = store


def install_fast_paths():
    """Call this once the language is patched for the interpreter."""
    for name in ARITHMETIC | LOGIC | COMPARISONS:
        _memoize(tl.tensor, f"__{name}__", partial(_specialize_operator, name, False))
        if name not in COMPARISONS:
            _memoize(tl.tensor, f"__r{name}__", partial(_specialize_operator, name, True))
    _memoize(tl.tensor, "to", _specialize_cast)
    _memoize(tl.tensor, "__getitem__", _specialize_reshape)
    specializers = {
        **{name: partial(_specialize_elementwise, f) for name, f in FUNCTIONS.items()},
        **dict.fromkeys(("arange", "full", "zeros"), _specialize_constant),
        **dict.fromkeys(("reshape", "expand_dims"), _specialize_reshape),
        "sum": partial(_specialize_reduction, np.add),
        "max": partial(_specialize_reduction, np.fmax),
        "fma": _specialize_fma,
        "program_id": _specialize_program_id,
        "where": _specialize_where,
        "load": _specialize_load,
    }
    for name, specialize in specializers.items():
        _memoize(tl, name, specialize)
    _replace_store()
