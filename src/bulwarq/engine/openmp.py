"""Borrowing the OpenMP threads that torch already runs.

After each large torch operation those threads spin for milliseconds, and threads of our own would have
to fight them for the cores. Handing them the kernel costs about a microsecond.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bulwarq.torch_internals import openmp_entry

PARALLEL = openmp_entry()  # 0 where torch has no such runtime


@intrinsic
def on_threads(typing: Any, parallel: Any, n_threads: Any, function: Any, arguments: Any) -> Any:
    """Call the compiled `function(*arguments)` on `n_threads` threads given `PARALLEL`, or else here."""
    signature = function.get_call_type(typing, tuple(arguments), {})
    compiled = function.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        packed = cgutils.alloca_once_value(builder, args[3])
        body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [packed.type]), "bulwarq_thread")
        body.linkage = "internal"
        inner = ir.IRBuilder(body.append_basic_block())
        values = cgutils.unpack_tuple(inner, inner.load(body.args[0]))
        context.call_internal_no_propagate(inner, compiled.fndesc, signature, values)
        inner.ret_void()
        context.add_linking_libs([compiled.library])

        unsigned = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [body.type, packed.type, unsigned, unsigned])
        with builder.if_else(cgutils.is_not_null(builder, args[0])) as (borrowed, alone):
            with borrowed:
                entry = builder.inttoptr(args[0], kind.as_pointer())
                builder.call(entry, [body, packed, builder.trunc(args[1], unsigned), unsigned(0)])
            with alone:
                builder.call(body, [packed])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, function, arguments), emit
