"""The portable backend with the optional parts of a GPU's backend, so that the core's paths for those run quickly."""

from moe_backends.backend import Capabilities
from moe_backends.kernels.backend import FEATURES
from moe_backends.portable import router
from moe_backends.portable.backend import PortableBackend
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import LocalRoutes


class _TopK:
    def __init__(self, spec):
        self._spec = spec

    def __call__(self, logits, bias):
        return router.route(self._spec, logits, bias)

    def linear(self, x, weight, bias):
        return router.linear(x, weight, bias)


class _Experts(PortableExperts):
    def fuse(self, spec):
        def route_and_run(weights, batch, routing):
            routes = router.route(spec, routing.logits, routing.bias)
            routing.load.scatter_add_(0, routes.ids.flatten(), routes.weights.isfinite().long().flatten())
            return self.run(weights, batch, LocalRoutes(routing.slots[routes.ids], routes.weights))

        return route_and_run


class _Fusing(PortableBackend):
    name = "fusing"

    def probe(self, device):
        return Capabilities(FEATURES, "plain PyTorch")

    def build(self, spec, device):
        return _Experts(spec, device)

    def build_router(self, spec, device):
        return _TopK(spec)


FUSING = _Fusing()
