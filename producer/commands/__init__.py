"""The subcommands of `producer`. Each reads its flags, calls `Client`, and prints what that returns."""
