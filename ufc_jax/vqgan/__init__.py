"""Stage one: a VQGAN, which encodes an image as a grid of discrete codes."""
