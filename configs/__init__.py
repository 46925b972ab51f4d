"""The configs that come with the package. Each states what differs from a preset."""
