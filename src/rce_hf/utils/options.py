"""Dataclass fields that are also command-line flags, and their validation."""

from dataclasses import field
from typing import Any

from rce_hf.utils.errors import InputError


def define_option(default: object, help_text: str, **metadata: object) -> Any:
    """Define a dataclass field that `HfArgumentParser` turns into a flag.

    Args:
        default: The default value.
        help_text: The description that `--help` shows.
        **metadata: Further field metadata, such as `minimum`.

    Returns:
        The field, typed as `Any` so that it can be assigned to an attribute of any type.
    """
    return field(default=default, metadata={"help": help_text, **metadata})


def check_minimum(name: str, value: float | None, minimum: float) -> None:
    """Raise an `InputError` if an option is below its minimum, or NaN.

    Args:
        name: The flag's name, without dashes.
        value: Its value. None passes.
        minimum: The smallest valid value.
    """
    if value is not None and not value >= minimum:
        raise InputError(f"--{name} {value} is below its minimum of {minimum}.")
