"""A Llama-style language model made of the workbench's kernels: load or make one, train it, and sample from it."""

from workbench.lm.config import Config
from workbench.lm.model import Model, load
from workbench.lm.tokenizer import Tokenizer
from workbench.lm.trainer import Trainer

__all__ = ["Config", "Model", "Tokenizer", "Trainer", "load"]
