"""`scripts/gpu-check`: every GPU path of mpt, checked on this machine's cards."""
