"""`torch.compile(module, backend="flambeau")`, which finds `backend` by an entry point."""

from flambeau._dynamo.graph import backend

__all__ = ["backend"]
