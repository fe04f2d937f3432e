from tests.formats.conftest import release_directory, working_copy

__all__ = ["release_directory", "working_copy"]
