"""What a finding adds to its advice once that advice has been run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TriedRemedies:
    """The remedies that were run for a trace's first finding."""

    other_format: str | None  # in which the model is safe as it is
    keeping_helps: bool | None  # whether keeping its module in fp32 is enough; None if the finding does not advise that
    inputs_need_fp32: bool = False  # rounding the model's inputs alone does too much harm

    @property
    def advice(self) -> str:
        sentences = []
        if self.keeping_helps:
            sentences.append("With that module in fp32 and all other ops still rounded, the output was safe.")
        elif self.keeping_helps is not None:
            sentences.append(
                "Keeping only that module in fp32 was tried, and is not enough. `numstab plan` finds the rest."
            )
        if self.inputs_need_fp32:
            sentences.append("The inputs must stay in fp32 too, since rounding only those is already too much.")
        if self.other_format:
            sentences.append(f"Or use {self.other_format}, which was safe on the traced inputs.")
        return " ".join(sentences)
