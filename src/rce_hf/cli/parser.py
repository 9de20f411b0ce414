"""An argument parser that rejects repeated and abbreviated flags."""

import argparse


class _StoreOnceAction(argparse.Action):
    """Like argparse's `store` action, but a second occurrence of the flag is an error."""

    was_used = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        if flag is not None and self.was_used:
            parser.error(f"{flag} is repeated, and only its last value would take effect")
        self.was_used = True
        setattr(namespace, self.dest, values)


def create_parser(prog: str, description: str) -> argparse.ArgumentParser:
    """Create a parser that rejects a repeated flag, and an abbreviation such as `--seed` for `--seeds`.

    Args:
        prog: The command's name in usage messages.
        description: The first paragraph of `--help`.

    Returns:
        A parser for a single command line. It records which flags it has seen, so it cannot be reused.
    """
    parser = argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False)
    # The key `None` selects the action of arguments that specify no `action`.
    parser.register("action", None, _StoreOnceAction)
    return parser
