"""A drive's records as compiled code accesses them, and its calls of C functions."""

from typing import Any

from llvmlite import ir
from numba import types

from flashstream.kernels import drive_records as layouts
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I64, Value, kernel_helper
from flashstream.kernels.cpu.runtime.record_access import create_record_cast
from flashstream.kernels.drive import READ_COMPLETION, READ_REQUEST

as_call = create_record_cast(layouts.CALL_RECORD)
as_drive = create_record_cast(layouts.DRIVE_RECORD)
as_aio_drive = create_record_cast(layouts.AIO_DRIVE_RECORD)
as_thread_drive = create_record_cast(layouts.THREAD_DRIVE_RECORD)
as_worker = create_record_cast(layouts.WORKER_RECORD)
as_read_request = create_record_cast(READ_REQUEST)
as_read_completion = create_record_cast(READ_COMPLETION)
_as_file, _as_request = map(create_record_cast, (layouts.FILE_RECORD, layouts.REQUEST_RECORD))
_FILE_BYTES, _REQUEST_BYTES = layouts.FILE_RECORD.itemsize, layouts.REQUEST_RECORD.itemsize


@kernel_helper
def get_file(context: int, file_index: int) -> Any:
    return _as_file(as_drive(context).files + file_index * _FILE_BYTES)


@kernel_helper
def get_request_address(context: int, tag: int) -> int:
    return as_drive(context).requests + tag * _REQUEST_BYTES


@kernel_helper
def get_request(context: int, tag: int) -> Any:
    return _as_request(get_request_address(context, tag))


def _emit_call(function: Value, *arguments: Value) -> Value:
    pointer = v.to_pointer(function, ir.FunctionType(I64, [I64] * len(arguments)))
    return Value(v.get_builder().call(pointer, [argument.ir for argument in arguments]))


# For functions that return 64 bits, and for those that return 32 and leave the others undefined.
call_int64 = v.vectorised(_emit_call, types.int64)
call_int32 = v.vectorised(
    lambda *values: _emit_call(*values).cast("trunc", v.I32).cast("sext", I64), types.int64
)


@kernel_helper
def run_call(address: int) -> int:
    """Run the `CALL_RECORD` at `address`, and return the low 32 bits of its result."""
    call = as_call(address)
    return call_int32(call.function, call.first, call.second, call.third, call.fourth)
