"""The paragraph in a notebook cell's output that says which results were loaded, not computed."""

from collections import Counter
from dataclasses import dataclass, field

from IPython import get_ipython
from IPython.display import DisplayHandle


@dataclass
class ReuseReport:
    """Shows at most one paragraph in each cell, and updates it in place."""

    execution_count: int | None = None  # of the cell that reported last
    handle: DisplayHandle | None = None
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    cell_counts: Counter[str] = field(default_factory=Counter)
    total_counts: Counter[str] = field(default_factory=Counter)

    def update(self, total_counts: Counter[str]) -> None:
        """Add the increase of the cache's `total_counts` since the last call to the current cell's paragraph."""
        increase, self.total_counts = total_counts - self.total_counts, total_counts.copy()
        if increase and get_ipython():
            self.show(increase, [])

    def add_note(self, note: str) -> None:
        """Add a sentence to the current cell's paragraph, once. Outside IPython, print it."""
        if get_ipython():
            self.show(Counter(), [note])
        else:
            print(note)

    def show(self, counts: Counter[str], notes: list[str]) -> None:
        """Extend the current cell's paragraph, or start one."""
        if (execution_count := get_ipython().execution_count) != self.execution_count:
            self.execution_count, self.handle, self.notes, self.cell_counts = execution_count, None, {}, Counter()
        self.cell_counts += counts
        self.notes |= dict.fromkeys(notes)
        summary = "; ".join(f"{kind}: {count}" for kind, count in self.cell_counts.items())
        sentences = [*self.notes, *([f"Reused, not recomputed ({summary})."] if summary else [])]
        is_new, self.handle = self.handle is None, self.handle or DisplayHandle()
        (self.handle.display if is_new else self.handle.update)({"text/markdown": f"*{' '.join(sentences)}*"}, raw=True)
