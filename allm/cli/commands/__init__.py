"""One module for each subcommand, defining `add_arguments(parser)` and `run_command(args) -> int`.

`train` defines `main(argv) -> int` instead, because its flags depend on the detector.
"""
