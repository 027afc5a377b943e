"""Why a network gave no values. Importing this imports no TensorRT."""

from trtsplit.errors import TrtsplitError


class EvaluationError(TrtsplitError):
    """Base of the errors below."""


class NotChecked(EvaluationError):
    """The evaluator can't compute this network, so it may be right or wrong."""


class Undefined(EvaluationError):
    """A result depends on something that TensorRT leaves undefined, such as an index out of range."""


class WouldFail(Undefined):
    """The engine would stop with an error on these inputs, as for a reshape to another number of elements."""


class BadBinding(EvaluationError):
    """An engine would refuse these inputs: their number, dtype, rank or sizes."""
