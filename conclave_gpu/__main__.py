"""Run the `conclave` command as `python -m conclave_gpu`."""

from conclave_gpu.cli import main

main()
