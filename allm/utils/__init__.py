"""I/O, logging, device and process utilities that have no domain knowledge."""
