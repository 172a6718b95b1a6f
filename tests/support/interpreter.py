"""Makes Triton's interpreter fit for kernels that are built from many small functions."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter


@cache
def mend():
    # Its broadcast turns the result of a scalar comparison into an integer, which it then refuses as a mask.
    interpreter.InterpreterBuilder.create_splat = lambda _, to, x: interpreter.TensorHandle(
        np.full(to.shape, x.data.flat[0]), x.dtype.scalar
    )

    # It sets up the whole language again for every call, and checks for overflows that it never reports.
    call = interpreter.InterpretedFunction.__call__

    def call_once_set_up(self, *args, **kwargs):
        if tl.core.is_builtin(tl.core.load):
            return call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_once_set_up
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    if triton.knobs.runtime.interpret:
        _remember_types()
        _remember_constants()


def _remember_types():
    """A third of its time goes to describing the same few types and shapes, afresh for each operation."""
    build_block, build_tensor, blocks, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block(self, element, shape):
        if (key := (str(element), *map(int, shape))) not in blocks:
            build_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if (key := str(type)) not in tensors:
            build_tensor(self, None, type)
            tensors[key] = vars(self).copy()
        vars(self).update(tensors[key], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _remember_constants():
    """Most operations have a number on the right, which it converts and spreads over a block each time."""
    match, constants = interpreter.interpreter_semantic.binary_op_type_checking_impl, {}

    def operands(left, right, *flags, **named):
        if not (isinstance(left, tl.tensor) and isinstance(right, int | float)):
            return match(left, right, *flags, **named)
        if (key := (str(left.type), repr(right), *flags, *named.items())) in constants:
            return left, constants[key]
        converted, constant = match(left, right, *flags, **named)
        if converted is left:
            constants[key] = constant
        return converted, constant

    interpreter.interpreter_semantic.binary_op_type_checking_impl = operands
