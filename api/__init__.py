"""A fast, correct and explainable graph partitioner for Torch-TensorRT."""
