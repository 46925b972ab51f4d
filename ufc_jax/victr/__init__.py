"""VICTR: parses captions into scene graphs, and embeds their objects as text features."""
