import importlib
import pkgutil
from dataclasses import dataclass

from numstab_core import rules
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable


@dataclass
class Reading:
    value: float
    location = Location("gauge", format="fp16")


def test_a_table_gives_its_findings_in_order_and_the_worst_as_its_verdict():
    table = RuleTable()
    table.rule("warm", Severity.INFO, when=lambda case: case.value > 1, basis="")(
        lambda case: FindingText("Warm.", "Wait.")
    )
    table.rule("hot", lambda case: list(Severity)[case.value - 2], when=lambda case: case.value > 2, basis="")(
        lambda case: FindingText(f"At {case.value}.", "Stop.", Location("core"))
    )
    assert [table.verdict(Reading(value)) for value in (1, 2, 3, 4)] == ["safe", "safe", "risky", "unsafe"]
    assert [(f.kind, f.message, f.name) for f in table.findings(Reading(4))] == [
        ("warm", "Warm.", "gauge"),
        ("hot", "At 4.", "core"),
    ]
    assert table.choose(Reading(4)).kind == "warm"


def test_every_rule_gives_a_reason_for_its_threshold():
    modules = (
        importlib.import_module(found.name) for found in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}.")
    )
    tables = {id(item): item for module in modules for item in vars(module).values() if isinstance(item, RuleTable)}
    assert len(tables) > 20
    assert [rule.kind for table in tables.values() for rule in table.rules if not rule.basis.endswith(".")] == []
