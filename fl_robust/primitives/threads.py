"""Running kernels on torch's own threads."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from fl_robust.forking import openmp

# After each parallel operation, torch's OpenMP threads spin for a while, and would take cores
# from a second pool. So kernels borrow them, where torch is built on a runtime that allows it.
_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_fork_join = openmp("GOMP_parallel")


def run_tasks(task: Callable[[int], None], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`, on up to `count` threads, and wait for them."""
    if count == 1:
        task(0)
    elif _fork_join is None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(task, range(count)))
    else:
        waiting, done = iter(range(count)), []
        errors: list[BaseException] = []

        def body(_: int) -> None:
            try:
                for index in waiting:
                    task(index)
                    done.append(index)
            except BaseException as error:  # ctypes would print it and carry on
                errors.append(error)

        # A team of another size than torch's would make OpenMP end or start threads.
        _fork_join(_Body(body), None, torch.get_num_threads(), 0)
        if errors or len(done) < count:
            raise errors[0] if errors else KeyboardInterrupt
