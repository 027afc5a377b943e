"""Tensor parallelism: one exported graph becomes a graph per rank, and weights move in place."""

from trtsplit.distributed.ranks import PeerError
from trtsplit.distributed.sharding.expansion import expand
from trtsplit.distributed.transport.weights import recv_weights, scatter_weights, send_weights

__all__ = ["PeerError", "expand", "recv_weights", "scatter_weights", "send_weights"]
