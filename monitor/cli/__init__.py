"""The `trainermon` command. Each subcommand is one file, imported only when it is used."""
