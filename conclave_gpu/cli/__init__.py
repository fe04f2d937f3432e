"""The `conclave` command. It parses options and prints results; the logic is in the other packages."""

import atexit
import gc


def main() -> None:
    """Run the installed `conclave` command."""
    # Library objects live until exit, and garbage collection over them costs a fifth of a small run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    from conclave_gpu.cli.app import app

    app(prog_name="conclave")
