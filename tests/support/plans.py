"""Either op's plans for a layer."""

from sm12x_plugin.ops.base import op_for
from sm12x_plugin.runtime.schedules import plan_at, plans_in


def plan_for(layer, tokens, device):
    return plan_at(op_for(layer).schedule(device), tokens)


def reachable_plans(layer, device):
    return plans_in(op_for(layer).schedule(device))
