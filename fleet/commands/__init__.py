"""The `fleet` command's subcommands."""
