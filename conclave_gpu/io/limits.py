"""Input size limits. Larger inputs are rejected before they consume time or memory."""

MAX_COLUMNS = 50_000
MAX_LINE_BYTES = 1 << 20
MAX_SAMPLES = 100_000
MAX_SMALL_TABLE_BYTES = 32 << 20
MAX_WORKBOOK_BYTES = 2 << 30
"""The maximum decompressed size of an Excel workbook."""
MAX_EXPANSION = 200
"""The maximum ratio of decompressed to compressed size, beyond the first `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 64 << 20
