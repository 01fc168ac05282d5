from moe_backends.kernels.platform import *
def choose_tiles(problem, card):
    if problem.tokens <= 2 and problem.packed:
        return FewTokenTiles(VectorTile(4, 64, 4), VectorTile(16, 32, 4, routes=2))
    t = MatrixTile(16, 64, 64, 4, 3, described=problem.packed and not problem.spec.interleaved)
    return GroupedTiles(t, t)
