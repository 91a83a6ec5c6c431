"""What is known of the two sides' tokenizers, processors and settings, once they have been compared."""

from dataclasses import dataclass, field

from numstab_core.results.skipped import Skipped
from numstab_core.rules.ports import OtherPart


@dataclass
class FileComparison:
    """The other files of this folder fill one in, and a diff's result is made with it."""

    differences: list[OtherPart] = field(default_factory=list)
    unread: list[Skipped] = field(default_factory=list)  # the candidate's parts that cannot be used
    borrowed: list[str] = field(default_factory=list)  # the parts that it lacks, for which the reference's stand in
    unused: list[str] = field(default_factory=list)  # the parts that only the candidate has

    @property
    def changes_the_run(self) -> bool:
        """Whether a part that differs has had its effect on the candidate's outputs."""
        return any(difference.was_run for difference in self.differences)
