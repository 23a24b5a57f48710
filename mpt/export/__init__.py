"""What `mpt export` adds to the weights: a model card, and GGUF through llama.cpp."""
