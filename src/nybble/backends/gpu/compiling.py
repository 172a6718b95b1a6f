"""Compiles all the kernels of a step side by side. Triton's passes, which take most of the time, release the GIL."""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from threading import Thread

import triton

ONLY_COMPILING = ContextVar("only compiling", default=False)


class _ThreadEach:
    """A `ThreadPoolExecutor` would refuse work once the main thread has ended, while others may still use a model."""

    def submit[Kernel](self, compile: Callable[[], Kernel]) -> Future[Kernel]:
        future: Future[Kernel] = Future()

        def work() -> None:
            try:
                future.set_result(compile())
            except Exception as error:
                future.set_exception(error)

        Thread(target=work, name="nybble compiler").start()
        return future


def compile_together(step: Callable[[], object]) -> None:
    """Goes through `step` without launching anything, and waits for the kernels that it would launch."""
    token = ONLY_COMPILING.set(True)
    try:
        with triton.AsyncCompileMode(_ThreadEach()):
            step()
    finally:
        ONLY_COMPILING.reset(token)
