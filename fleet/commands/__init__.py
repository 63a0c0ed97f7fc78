"""The subcommands of `fleet`. They print, and the rest of the package only logs."""
