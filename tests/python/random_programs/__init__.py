"""Random programs, compared with eager PyTorch.

Run `python -m random_programs --help` in tests/python.
"""
