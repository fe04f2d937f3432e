"""`conclave doctor`."""

import typer

from conclave_gpu.cli.options import Device, Threads

_ROW_FORMAT = "{:<8}{:<19}{:<13}{:<14}{}"


def doctor(device: Device = "auto", threads: Threads = None) -> None:
    """Show versions and devices, and check each primitive on this machine. Exit status 1 on failure."""
    from conclave_gpu.evaluation.doctor.diagnosis import run_diagnostics

    diagnosis = run_diagnostics(device, threads)
    typer.echo(", ".join(f"{name} {version}" for name, version in diagnosis.versions.items()))
    typer.echo(f"CPU: {diagnosis.cpu_description}\nGPU: {diagnosis.gpu_description}\n")
    typer.echo(_ROW_FORMAT.format("Device", "Work", "Runs on", "Compared with", "Result"))
    for *columns, error_message in diagnosis.check_results:
        typer.echo(_ROW_FORMAT.format(*columns, f"FAILED ({error_message})" if error_message else "ok"))
    if not diagnosis.is_healthy:
        typer.echo(
            "\nResults of the failed operations are unreliable; please report this output. "
            "--device cpu disables the GPU; CONCLAVE_RAPIDS=0 disables cuML, cuGraph and cuDF."
        )
        raise typer.Exit(1)
    typer.echo("\nAll checks passed.")


COMMANDS: tuple = (doctor,)
