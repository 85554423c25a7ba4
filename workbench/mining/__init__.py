"""An exact proof-of-work search, for Quantus's Poseidon2, Bitcoin's SHA-256d or a hash of your own."""

from workbench.mining.hashes import Hash
from workbench.mining.job import Job
from workbench.mining.miner import Miner
from workbench.mining.results import SearchError, SearchResult

__all__ = ["Hash", "Job", "Miner", "SearchError", "SearchResult"]
