"""Migrates the files of version 1, as plain decoded data, to version 2. Keys that version 2 lacks are ignored later."""

from typing import Any

Fields = dict[str, Any]

_KIND_OF_TYPE = {
    "Open": "open",
    "Compare": "compare",
    "Diff": "diff",
    "Trace": "trace",
    "FindFix": "plan",
    "OpenPlan": "open_plan",
    "CheckStability": "stability",
    "CheckGradient": "gradcheck",
    "Random": "random",
    "Typed": "typed",
    "Uploaded": "uploaded",
    "OfSource": "checkpoint",
}


def migrate_card(card: Fields) -> Fields:
    return card | {"request": _migrate_request_part(card["request"]), "saved_at": card["made"]}


def migrate_answer(answer: Fields) -> Fields:
    """The keys that are read with `get` are missing from what release 1 kept."""
    migrated = answer | {
        "model": _migrate_request_part(answer["model"]),
        "parameter_count": answer.get("parameters", 0),
        "run_error": answer["unrunnable"],
        "measured_mixes": [{"mix": mix, **figures} for mix, figures in answer["measured"]],
        "layer_scores": answer.get("scores", []),
        "quantised_models": [model | model["result"] | model["result"]["held_out"] for model in answer.get("made", [])],
        "quantise_error": answer.get("unquantisable", ""),
    }
    if answer["weighed"]:
        migrated["sensitivity"] = answer["weighed"]["sensitivity"] | {"format_results": answer["weighed"]["tried"]}
    if answer.get("written"):
        migrated["written_fix"] = answer["written"] | {"fix_index": answer["written"]["fix"]}
    return migrated


def _migrate_request_part(part: Any) -> Any:
    """Migrate a request, or any value within one. Version 1 names each one's class under `type`."""
    if not isinstance(part, dict):
        return part
    fields = {key: _migrate_request_part(value) for key, value in part.items()}
    class_name = fields.get("type")
    if not isinstance(class_name, str):  # settings, or tensors by name, of which one may be called "type"
        return fields
    if class_name == "Given":
        return fields | {"location": fields["place"], "npy_format": fields["untyped"]}
    if class_name == "Inputs":
        return fields | {"data": fields.get("data") or fields["image"]}
    return fields | {"kind": _KIND_OF_TYPE.get(class_name)}
