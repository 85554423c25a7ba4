"""Our kernels in the models of Hugging Face's transformers. These modules import that library."""
