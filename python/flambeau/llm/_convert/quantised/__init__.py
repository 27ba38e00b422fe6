"""Checkpoints that are published quantised. Each reader turns its format into a `Stored`, whose
integers and scales reach the compiler unchanged."""
