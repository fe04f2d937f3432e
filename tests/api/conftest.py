from tests.consensus.conftest import cells_file, run, table

__all__ = ["cells_file", "run", "table"]
