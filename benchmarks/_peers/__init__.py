"""The comparison with other loaders: its workloads, its contenders, and how each is measured."""

import warnings

warnings.simplefilter("ignore", UserWarning)  # Peers speak of missing GPU libraries, and of more workers than cores.
warnings.filterwarnings("ignore", "lancedb fork support")  # No process that has used it forks.
