"""The subcommands of `rce-hf`, which parse arguments and print results. The entry point is `rce_hf_cli.main`."""
