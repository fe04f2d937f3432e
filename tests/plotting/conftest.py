from tests.annotation.conftest import finished_run, run, table

__all__ = ["finished_run", "run", "table"]
