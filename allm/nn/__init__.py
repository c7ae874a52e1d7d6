"""Attention and linear kernels, sequence packing and LoRA, independent of any particular model."""
