"""Upper bounds on sizes that come from files and options. Each is far above what a real model needs."""

MAX_LAYERS = 4096
MAX_WIDTH = 2**24  # a hidden size, an intermediate size or an adapter's rank
MAX_TOKENS = 2**24  # in a command's options
MAX_CONFIG_MIB = 16
MAX_LISTING_MIB = 256  # a file with an entry for each tensor, token or expert
