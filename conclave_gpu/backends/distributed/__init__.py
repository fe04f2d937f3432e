"""Running tasks on Dask workers."""
