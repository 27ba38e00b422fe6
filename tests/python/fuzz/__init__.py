"""Random programs, held against eager PyTorch. Run `python -m fuzz --help` in tests/python."""
