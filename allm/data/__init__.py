"""Load labeled audio from any supported layout as a `datasets.DatasetDict` with the schema of `allm.data.rows`."""
