"""The work behind the commands, one job a file. Each gives plain data, which is what `--json` prints."""
