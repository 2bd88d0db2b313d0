"""Running a kernel on the OpenMP threads that torch has already started.

After each large torch operation those threads spin for milliseconds, and threads of our own would
compete with them for the cores. Handing them the kernel costs about a microsecond.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bulwarq.engine.numba_internals import call_emitter, on_stack, unpack_tuple
from bulwarq.torch_internals import openmp_entry

PARALLEL = openmp_entry()  # 0 where torch has no such runtime


@intrinsic
def on_threads(typing: Any, parallel: Any, n_threads: Any, function: Any, arguments: Any) -> Any:
    """Call the compiled `function(*arguments)` on `n_threads` threads given `PARALLEL`, or else here."""
    emit_call = call_emitter(typing, function, arguments)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        packed = on_stack(builder, args[3])
        body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [packed.type]), "bulwarq_thread")
        body.linkage = "internal"
        inner = ir.IRBuilder(body.append_basic_block())
        emit_call(context, inner, unpack_tuple(inner, inner.load(body.args[0])))
        inner.ret_void()

        unsigned = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [body.type, packed.type, unsigned, unsigned])
        with builder.if_else(builder.icmp_unsigned("!=", args[0], args[0].type(0))) as (threaded, alone):
            with threaded:
                entry = builder.inttoptr(args[0], kind.as_pointer())
                builder.call(entry, [body, packed, builder.trunc(args[1], unsigned), unsigned(0)])
            with alone:
                builder.call(body, [packed])

    return types.none(types.int64, types.int64, function, arguments), emit
