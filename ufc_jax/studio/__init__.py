"""The studio: the web page that `serve` opens, and its server."""
