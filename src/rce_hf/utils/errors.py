"""The exception for invalid input."""


class InputError(ValueError):
    """An invalid argument or input file. The command line prints it as one line, without a traceback."""
