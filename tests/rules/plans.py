"""Reads and applies the fixes of a plan."""

import copy


def plain_cast_passes(plan):
    return next(fix.met for fix in plan.fixes if (fix.kind, fix.format) == ("cast", plan.format))


def fixed(plan, model):
    namespace = {}
    exec(plan.code, namespace)  # noqa: S102
    return namespace["apply"](copy.deepcopy(model))
