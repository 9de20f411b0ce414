"""Synchronizes the processes of a run outside the training loop, without `--ddp_timeout` and with shared errors."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from torch import distributed
from transformers import TrainingArguments

from rce_hf.training.signals import StopSignal, postpone_stop_signals
from rce_hf.utils.errors import InputError

_Value = TypeVar("_Value")

# A process group needs a finite timeout, but reading a corpus or writing a checkpoint may take any time.
_TIMEOUT = timedelta(days=14)
# Marks an exception that all processes are raising already, so that an enclosing block does not send it again.
_IS_SHARED_ATTRIBUTE = "_is_shared_with_all_processes"


@contextmanager
def synchronize_processes(args: TrainingArguments) -> Iterator[None]:
    """Wait at the end of the block for all processes. If the block raises in one process, it raises in all.

    Every process must enter the block. Blocks can be nested and can call `gather_values`, but must not use the default
    process group: a process that waits there cannot receive an error.

    Args:
        args: Provides the process count and index.

    Yields:
        Nothing.
    """
    if args.world_size == 1:
        yield
        return
    group = _create_process_group(distributed.group.WORLD)
    try:
        yield
    except BaseException as error:
        if not hasattr(error, _IS_SHARED_ATTRIBUTE):
            setattr(error, _IS_SHARED_ATTRIBUTE, True)
            # Sending fails if another process has exited, which must not hide `error`.
            with postpone_stop_signals(), suppress(RuntimeError):
                _gather_objects(_convert_error(error, args.process_index), group)
        raise
    gather_values(None, args)


def gather_values(value: _Value, args: TrainingArguments) -> list[_Value]:
    """Wait for all processes and exchange a value, or raise the error of a process in `synchronize_processes`.

    Args:
        value: A picklable value other than an exception.
        args: Provides the process count.

    Returns:
        The value of each process, by process index.
    """
    if args.world_size == 1:
        return [value]
    with postpone_stop_signals():
        values = _gather_objects(value, _create_process_group(distributed.group.WORLD))
        for error in values:
            if isinstance(error, BaseException):
                setattr(error, _IS_SHARED_ATTRIBUTE, True)
                raise error
    return values


@cache
def _create_process_group(default_group: "distributed.ProcessGroup") -> "distributed.ProcessGroup":
    """Create one group with `_TIMEOUT` for each default group."""
    group = distributed.new_group(timeout=_TIMEOUT, backend=distributed.get_backend(default_group))
    # NCCL connects at the first operation, under the default group's timeout.
    _gather_objects(None, group)
    return group


def _gather_objects(value: Any, group: "distributed.ProcessGroup") -> list[Any]:
    """This takes two collective operations, between which a signal must not raise."""
    values = [None] * group.size()
    distributed.all_gather_object(values, value, group)
    return values


def _convert_error(error: BaseException, process_index: int) -> BaseException:
    """Return the exception for the other processes. The original one may not be picklable."""
    if isinstance(error, KeyboardInterrupt):
        return StopSignal(getattr(error, "signal_number", signal.SIGINT))
    for error_type in (InputError, OSError):
        if isinstance(error, error_type):
            return error_type(f"Process {process_index}: {error}")
    return RuntimeError(f"Process {process_index}: {type(error).__name__}: {error}")
