"""What ``verify`` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Check(NamedTuple):
    """``name`` is a segment's, or "outputs". ``compared`` counts the tensors that had a reference."""

    name: str
    compared: int
    max_error: float
    problem: str


class WrongOp(NamedTuple):
    """An op for which a network gives other values than PyTorch does from the same operands."""

    segment: str
    node: str
    op: str
    module: str
    source: str  # "file:line"
    code: str  # the text of that line
    problem: str

    def __str__(self) -> str:
        where = "".join(
            f", {word} {place}" for word, place in (("in", self.module), ("at", self.source)) if place
        )
        code = f"\n    {self.code}" if self.code else ""
        return f"{self.node} ({self.op}){where}{code}\n  {self.problem}"


class NetworkCheck(NamedTuple):
    """The network of the engine ``name``. ``unchecked`` says why it wasn't evaluated, or only in part."""

    name: str
    #: How many of its ops were compared with PyTorch, and the greatest difference in any one of them.
    compared: int = 0
    max_error: float = 0.0
    wrong: WrongOp | None = None
    unchecked: str = ""

    def __str__(self) -> str:
        if self.wrong:
            return f"WRONG at {self.wrong.node}"
        if self.unchecked:
            return f"not checked: {self.unchecked}"
        return f"{self.compared} op(s) compared, max error {self.max_error:.1e}"


@dataclass(frozen=True)
class Verification:
    """True if all that was compared matches. ``str`` gives the report."""

    ran_engines: bool
    checks: tuple[Check, ...]
    #: The first segment that diverges; "outputs" if only the results show it; None if all is well.
    first_divergence: str | None
    #: One for each engine, unless ``networks=False`` was given.
    networks: tuple[NetworkCheck, ...] = ()
    #: Where the networks came from, if the compiled model didn't hold them.
    note: str = ""
    #: What the model or the inputs given may have to do with the result.
    hints: tuple[str, ...] = ()

    @property
    def compared(self) -> tuple[str, ...]:
        """Which of "pytorch", "networks" and "engines" were compared with eager."""
        evaluated = any(network.compared or network.wrong for network in self.networks)
        return ("pytorch", *["networks"] * evaluated, *["engines"] * self.ran_engines)

    @property
    def first_wrong_op(self) -> WrongOp | None:
        return next((network.wrong for network in self.networks if network.wrong), None)

    @property
    def unchecked(self) -> tuple[NetworkCheck, ...]:
        """The networks that aren't known to be right, nor to be wrong."""
        return tuple(network for network in self.networks if network.unchecked and not network.wrong)

    def __bool__(self) -> bool:
        return self.first_divergence is None

    def __str__(self) -> str:
        lines = [
            "Ran the TensorRT engines on the GPU, and the other segments in PyTorch."
            if self.ran_engines
            else "Ran every segment in PyTorch. No TensorRT engine was run, so this checks the split, not the engines."
        ]
        for name, compared, error, problem in self.checks:
            result = (
                f"{compared} compared, max error {error:.1e}"
                if compared
                else "nothing in eager to compare with"
            )
            lines.append(f"  {name:<18} {problem or result}")
        if "networks" in self.compared:
            lines.append(
                "Evaluated the engines' networks on the CPU. This checks the conversion, not TensorRT's kernels."
            )
        elif self.networks:
            lines.append("No network was evaluated.")
        lines += [self.note] if self.note else []
        lines += [f"  {network.name:<18} {network}" for network in self.networks]
        if self.first_wrong_op:
            lines.append(f"First wrong op: {self.first_wrong_op}")
        lines += self.hints
        if not self:
            lines.append(f"First divergence: {self.first_divergence}.")
        elif self.unchecked:
            lines.append(
                f"Matches eager where it was compared. {len(self.unchecked)} network(s) not checked."
            )
        else:
            lines.append("Matches eager.")
        return "\n".join(lines)
