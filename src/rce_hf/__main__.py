"""Runs the `rce-hf` command as `python -m rce_hf`."""

from rce_hf_cli import main

main()
