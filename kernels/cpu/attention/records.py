"""Loading, inside a kernel, the span records and the parameters that `Launcher._intern` packs."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from flashstream.kernels import span_table
from flashstream.kernels.cpu.codegen import vector as v


def create_loader(record_class: type) -> Any:
    """Return an intrinsic that loads the named tuple `record_class` from an address.

    Each field takes 8 bytes. A `float` is loaded as float32, and a handle as its address.
    """
    is_float = [annotation is float for annotation in record_class.__annotations__.values()]
    field_types = [types.float32 if flag else types.int64 for flag in is_float]
    record_type = types.BaseTuple.from_types(field_types, record_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with v.use_builder(builder):
            fields = [
                v.load(v.F32 if flag else v.I64, v.Value(arguments[0]) + 8 * index).ir
                for index, flag in enumerate(is_float)
            ]
        return context.make_tuple(builder, record_type, fields)

    return intrinsic(lambda typing_context, address: (record_type(types.int64), generate))


load_span = create_loader(span_table.SpanRecord)
get_state_addresses = v.kernel_helper(span_table.get_state_addresses)


@v.kernel_helper
def get_pages(span: span_table.SpanRecord, pool_index: int) -> int:
    """Return the address of the page addresses of `span`'s sequence in one pool."""
    return span.block_table + pool_index * span.block_table_stride
