"""Writers of CSV, FCS and Parquet files, and atomic replacement of files."""
