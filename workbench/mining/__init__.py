"""An exact search for the Poseidon2 proof of work of the Quantus network."""

from workbench.mining.job import Job
from workbench.mining.miner import Miner, SearchResult
from workbench.mining.schedule import SearchError

__all__ = ["Job", "Miner", "SearchError", "SearchResult"]
