from itertools import count

import pytest
import yaml

from tests.spatial.tissues import read_raw_values


@pytest.fixture
def features(conclave, tmp_path):
    """A function that runs `conclave features` on the data frame `cells`.

    It returns the raw feature values, or the command's output if `status` is not 0.
    """
    run_counter = count()

    def run_features(cells, *options, settings=None, status=0):
        run_features.output_directory = tmp_path / f"features{next(run_counter)}"
        cells.to_parquet(tmp_path / "cells.parquet")
        if settings:
            (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
            options = (*options, "--config", tmp_path / "settings.yaml")
        run_features.output = conclave(
            "features",
            tmp_path / "cells.parquet",
            "--out",
            run_features.output_directory,
            *options,
            status=status,
        ).output
        return run_features.output if status else read_raw_values(run_features.output_directory)

    return run_features
