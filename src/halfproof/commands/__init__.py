"""The subcommands. Each has `add_arguments(parser)` and `run(args)`, and imports torch late."""
