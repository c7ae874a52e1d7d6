"""The web page and HTTP API of `allm serve`."""
