"""What a verdict rests on: its checks, its findings, and what was left out."""

from collections.abc import Sequence

import pandas as pd
import streamlit as st

from numstab_core.base.phrases import counted
from numstab_core.results.checks import Check, CheckName, CheckStatus
from numstab_core.results.run import Run
from numstab_core.results.showing.summaries import finding_title, group_findings, unread_first
from numstab_core.results.verdicts import Finding
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import widgets
from numstab_core.ui.views.badges import badge

_OF_A_RUN = (CheckName.REFERENCE, CheckName.RAN, CheckName.TASK)
_OF_VALUES: dict[str, str] = {CheckName.OUTPUT: "The values hold, in every slice"}


def checks_of(run: Run) -> None:
    """Draw a Run's checks, above its findings. Those that only repeat a finding leave the words to it."""
    said = tuple(finding.message for finding in run.findings if finding.is_serious)
    checks(run.checks, run.evidence, run.ran_a_model, said)


def checks(listed: Sequence[Check], evidence: str, ran_a_model: bool = True, said: tuple[str, ...] = ()) -> None:
    """Draw a badge for each check, and say why any has not passed. A result from before they were listed has none.

    Where no model ran, the checks of a run pass with nothing to look at, and are not drawn as if they had.
    """
    with st.container(gap="xsmall"):
        with st.container(horizontal=True, gap="xsmall"):
            for check in listed:
                if ran_a_model or check.name not in _OF_A_RUN or check.status != CheckStatus.PASSED:
                    name = check.name if ran_a_model else _OF_VALUES.get(check.name, check.name)
                    lead = "" if check.status == CheckStatus.PASSED else f"{check.status.capitalize()}: "
                    badge(check.status, lead + name)
            if not ran_a_model:
                badge("info", "No model was run")
        for check in listed:
            if check.status != CheckStatus.PASSED and not check.text.startswith(said):
                st.markdown(f"**{plain(check.name)}: {check.status}.** {plain(check.text)}")
        with st.expander("What was measured", type="compact"):
            for check in listed:
                st.markdown(f"**{plain(check.name)}: {check.status}.** {plain(check.text)}")
            st.markdown(plain(evidence))


def findings(run: Run) -> None:
    """Draw the findings that decide the verdict, and fold the others away."""
    groups = group_findings(run.findings)
    serious = [group for group in groups if group[0].is_serious]
    notes = [group for group in groups if not group[0].is_serious]
    if not serious:
        st.write("Nothing unsafe or risky was found.")
    for group in serious:
        _finding(group)
    if notes:
        with st.expander(f"{counted(sum(map(len, notes)), 'note')}, with no effect on the verdict"):
            for group in notes:
                _finding(group)


def _finding(group: list[Finding]) -> None:
    """Draw the worst of a group in full, and the rest in a table."""
    worst = group[0]
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            badge(worst.severity)
            st.markdown(f"**{plain(finding_title(worst))}**", width="content")
        st.text(worst.message)
        st.caption(plain(worst.advice))
        if len(group) > 1:
            with st.expander(f"{len(group) - 1:,} more like it", type="compact"):
                rest = pd.DataFrame({"finding": finding.message, "advice": finding.advice} for finding in group[1:])
                widgets.table(rest, f"{worst.severity}_{worst.kind}_{worst.format or 'all'}")


def skipped(run: Run) -> None:
    """List what was not measured. The list starts open if anything could not be read."""
    if run.skipped:
        with st.expander(
            f"{counted(len(run.skipped), 'item')} not measured", expanded=any(entry.unread for entry in run.skipped)
        ):
            widgets.table(pd.DataFrame(map(vars, unread_first(run))), "skipped")
