"""Estimates a step's memory, FLOP count and time from its compiled program."""
