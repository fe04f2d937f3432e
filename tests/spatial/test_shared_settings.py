from dataclasses import fields

from conclave_gpu.imaging.settings import ImagingSettings, read_imaging_settings
from conclave_gpu.spatial.settings import SpatialSettings


def test_imaging_commands_accept_a_file_with_spatial_sections(tmp_path):
    (path := tmp_path / "settings.yaml").write_text(
        "".join(f"{field.name}:\n" for field in fields(SpatialSettings) if field.name != "rules")
    )
    assert read_imaging_settings(path) == ImagingSettings()
