"""The files that people keep tensors and shapes in."""
