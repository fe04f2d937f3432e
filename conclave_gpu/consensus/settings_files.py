"""The file settings.yaml of a run."""

from pathlib import Path

from conclave_gpu.consensus.settings import Settings


def write_settings_file(path: Path, settings: Settings) -> None:
    """Write every value of `settings` to `path` as YAML, in field order."""
    import yaml

    path.write_text(yaml.safe_dump(settings.as_dict(), sort_keys=False, allow_unicode=True), encoding="utf-8")
