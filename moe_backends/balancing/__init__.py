"""Expert-parallel load balancing (EPLB), from loads to a placement. It touches no layer or process group."""
