from moe_backends.kernels.platform import GroupedTiles, Problem
def choose_tiles(problem: Problem) -> GroupedTiles | None:
    return None
