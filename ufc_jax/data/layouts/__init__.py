"""One reader for each supported data layout."""
