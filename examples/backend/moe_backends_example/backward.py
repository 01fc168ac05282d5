"""backward.py: the gradients of the dense experts."""

from collections.abc import Set

import torch

from moe_backends.backend import Batch, Weights
from moe_backends.routes import LocalRoutes
from moe_backends_example.dense import DenseExperts


class TrainableExperts(DenseExperts):
    def backward(
        self, weights: Weights, batch: Batch, routes: LocalRoutes, grad_y: torch.Tensor, wanted: Set[str]
    ) -> dict[str, torch.Tensor]:
        inputs = {"x": batch.x, "route_weights": routes.weights, **weights}

        def forward(variables: dict[str, torch.Tensor]) -> torch.Tensor:
            given = inputs | variables
            return self.run(given, Batch(given["x"]), LocalRoutes(routes.ids, given["route_weights"]))

        pull_back = torch.func.vjp(forward, {name: inputs[name] for name in wanted})[1]
        return pull_back(grad_y)[0]
