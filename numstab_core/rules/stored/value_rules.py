"""What is wrong with a stored tensor's values, or notable in them, whatever the format?"""

from numstab_core.base.phrases import counted
from numstab_core.results.vocabulary import Role, Severity
from numstab_core.rules.rule import FindingText, RuleTable
from numstab_core.rules.stored.stored_tensor import Badness, StoredTensor

VALUES: RuleTable[StoredTensor] = RuleTable()  # faults
REMARKS: RuleTable[StoredTensor] = RuleTable()

_COMPUTED = (Role.ACTIVATION, Role.GRADIENT)


@VALUES.rule(
    "nan",
    Severity.UNSAFE,
    when=lambda tensor: tensor.nan > 0,
    basis="One NaN spreads through every sum that it enters.",
)
def nan(tensor: StoredTensor) -> FindingText:
    advice = "Go back to a checkpoint from before the NaN appeared."
    if tensor.role in _COMPUTED:
        advice = "Look at the op that made it, and at any infinity before that."
    message = f"{tensor.name} holds {tensor.nan:,} NaN among {counted(tensor.count, 'value')}."
    return FindingText(message, f"No format can repair this. {advice}")


@VALUES.rule(
    "inf",
    Severity.UNSAFE,
    when=lambda tensor: (tensor.inf > 0) & ~tensor.is_mask,
    basis="An infinity times 0 is NaN. numerics/masks.py says which infinities are there on purpose.",
)
def inf(tensor: StoredTensor) -> FindingText:
    advice = "Unless it is a placeholder, it overflowed before it was saved: go back to an earlier or a wider copy."
    if tensor.role in _COMPUTED:
        advice = "If the op that made it overflowed, run that in a wider format, or scale its input down."
    message = f"{tensor.name} holds {counted(tensor.inf, 'infinite value')} among {tensor.count:,}, and is not a mask."
    return FindingText(message, advice)


@REMARKS.rule(
    "outlier_channel",
    Severity.INFO,
    when=lambda tensor: tensor.outlier_ratio >= 20,
    basis="The outlier features in LLM.int8() (Dettmers et al., 2022) are about 20 times the others.",
)
def outlier_channel(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"In {tensor.name}, {tensor.outlier_channel} peaks at {tensor.outlier_ratio:.3g} times the typical peak.",
        "A plain cast is not affected. One scale for the whole tensor would be, so scale it per channel or block.",
    )


@REMARKS.rule("all_zero", Severity.INFO, when=lambda tensor: tensor.zeros == tensor.count, basis="It has no threshold.")
def all_zero(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.name} is all zeros ({counted(tensor.count, 'value')}).",
        "Expected of a fresh bias or adapter. Otherwise it never trained, or was flushed by an earlier cast.",
    )


BADNESS: Badness = {
    nan: lambda tensor: tensor.nan,
    inf: lambda tensor: tensor.inf,
    outlier_channel: lambda tensor: tensor.outlier_ratio,
}
