"""Batch inference with Ray Data, on a local instance that only this machine can reach.

A compiled model pickles, so the workers need neither torch nor the file. On a cluster, compile for
every kind of processor that it has, and give `ray.init` its address.
"""

import os
import tempfile
from pathlib import Path

import flambeau
import numpy as np
import torch


class Classifier:
    """Ray makes one in each worker, and calls it with batches of any size."""

    def __init__(self, model: flambeau.Model) -> None:
        self.model = model

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"id": batch["id"], "scores": self.model(batch["features"])}


def keep_ray_local(home: str) -> None:
    """Ray reads these as it is imported."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Binds to loopback, on Linux too.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Without this file, Ray asks the clouds' metadata services where it is, statistics or not.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = home


def score(model: flambeau.Model, features: np.ndarray) -> np.ndarray:
    import ray

    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
    try:
        rows = [{"id": i, "features": x} for i, x in enumerate(features)]
        scored = ray.data.from_items(rows, override_num_blocks=4).map_batches(
            Classifier,
            fn_constructor_args=(model,),
            batch_size=64,
            compute=ray.data.ActorPoolStrategy(size=2),
        )
        return np.stack([row["scores"] for row in sorted(scored.take_all(), key=lambda r: r["id"])])
    finally:
        ray.shutdown()


def main() -> None:
    layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 10)
    network, features = torch.nn.Sequential(*layers).eval(), torch.randn(1000, 32)
    batch = ({0: torch.export.Dim.DYNAMIC},)
    model = flambeau.compile(network, (features,), dynamic_shapes=batch, threads=1)
    with tempfile.TemporaryDirectory() as home:
        keep_ray_local(home)
        scores = score(model, features.numpy())
    error = np.abs(scores - network(features).detach().numpy()).max()
    print(f"{len(scores)} rows, within {error:.1e} of PyTorch")


if __name__ == "__main__":
    main()
