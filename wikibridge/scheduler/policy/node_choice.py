"""Maui's node allocation policies: which of the nodes that fit a job gets."""

import numpy as np

from wikibridge.config.parameters.formula import Formula
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.interfaces import NodeChoice, NodeOffer
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.policy.speeds import node_speeds
from wikibridge.scheduler.state.nodes import NodeTable

_SIZES = {"PROCS": "procs", "MEM": "memory", "DISK": "disk", "SWAP": "swap"}


def speeds(table: NodeTable) -> Floats:
    """Relative speeds if nodes differ in them, and otherwise processor speeds."""
    relative = node_speeds(table)
    if len(relative) and relative.min() < relative.max():
        return relative
    return table.column("proc speed", lambda _, config: config.proc_speed)


def fixed_order(table: NodeTable, policy: str) -> Ints:
    """All nodes, the best first, as far as their fixed properties tell."""
    listed = np.arange(len(table.nodes))
    if policy == "LASTAVAILABLE":
        return listed[::-1].copy()
    if policy == "FASTEST":
        return (-speeds(table)).argsort(kind="stable")
    if policy in ("MINRESOURCE", "CPULOAD"):
        return np.lexsort((-listed, *(table.size(name) for name in ("procs", "memory"))))
    return listed


def _load(table: NodeTable) -> Floats:
    return table.column("load", lambda node, _: node.load)


class _OnTable:
    """A built-in policy reads the columns of the nodes, which a plugin is not given."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table


class TightestInTime(_OnTable):
    """LASTAVAILABLE: the nodes whose next reservation follows the job most closely."""

    def score_nodes(self, offer: NodeOffer) -> Ints:
        return -self._table.planner.next_claims(offer.end).take(offer.indices)


class MostIdle(_OnTable):
    """CPULOAD. Today's load says nothing about a later start."""

    def score_nodes(self, offer: NodeOffer) -> Floats:
        table, planner = self._table, self._table.planner
        if offer.start > planner.now:
            return np.zeros(len(offer.indices))
        idle: Floats = np.minimum(table.size("procs") - _load(table), planner.free[PROCS])
        return idle.take(offer.indices)


class ByFormula(_OnTable):
    """PRIORITY: each node's PRIORITYF."""

    def __init__(self, table: NodeTable, formulas: list[Formula]) -> None:
        super().__init__(table)
        self._numbers = {formula: number for number, formula in enumerate(dict.fromkeys(formulas))}

    def score_nodes(self, offer: NodeOffer) -> Floats:
        scores = self._variable("PRIORITY", offer) + 100 * self._variable("PREF", offer)
        numbers = self._table.column(
            "formula", lambda _, config: self._numbers[config.formula] if config.formula else -1
        ).take(offer.indices)
        for formula, number in self._numbers.items():
            if (own := numbers == number).any():
                values = {name: self._variable(name, offer)[own] for name in formula.names}
                with np.errstate(all="ignore"):
                    scores[own] = np.nan_to_num(formula.evaluate(values))
        return scores

    def _variable(self, name: str, offer: NodeOffer) -> Floats:
        table, planner, indices = self._table, self._table.planner, offer.indices
        match name:
            case "RESAFFINITY":
                return offer.affinity.astype(np.float64)
            case "PREF":
                wanted = offer.job.preferred_features
                having = [table.having("feature", feature).take(indices) for feature in wanted]
                return np.array(np.any([np.zeros(len(indices)), *having], axis=0), np.float64)
            case "JOBCOUNT":
                return np.array([len(planner.occupants[i]) for i in indices.tolist()], np.float64)
            case "LOAD":
                values = _load(table)
            case "PRIORITY":
                values = table.column("priority", lambda _, config: config.priority)
            case "SPEED":
                values = table.column("any speed", lambda n, config: config.proc_speed or n.speed)
            case "USAGE":
                values = table.busy_percent()
            case _ if name.startswith("C"):
                values = table.size(_SIZES[name[1:]])
            case _:
                values = planner.free[table.resources[_SIZES[name[1:]]]].astype(np.float64)
        return values.take(indices)


def _best_run(offer: NodeOffer, order: Ints, position: Floats) -> Floats:
    """Favour the run of nodes, in `order`, that holds the request over the least distance."""
    request = offer.request
    room = offer.room.take(order)
    if request.tasks_per_node:
        room = (room >= request.tasks_per_node) * request.tasks_per_node
    sums, firsts = room.cumsum(), np.arange(len(order))
    lasts = np.maximum(sums.searchsorted(sums - room + request.tasks), firsts + request.nodes - 1)
    whole = (lasts < len(order)) & (room > 0)
    scores = np.zeros(len(order))
    if whole.any():
        firsts, lasts = firsts[whole], lasts[whole]
        best = (position.take(lasts) - position.take(firsts)).argmin()
        scores[order[firsts[best] : lasts[best] + 1]] = 1
    return scores


class Balanced(_OnTable):
    """MAXBALANCE: the nodes with the least spread of speed."""

    def score_nodes(self, offer: NodeOffer) -> Floats:
        speed = speeds(self._table).take(offer.indices)
        order = speed.argsort(kind="stable")
        return _best_run(offer, order, speed.take(order))


class Contiguous:
    """CONTIGUOUS: the shortest stretch of the manager's list."""

    def score_nodes(self, offer: NodeOffer) -> Floats:
        order = offer.indices.argsort()
        return _best_run(offer, order, offer.indices.take(order).astype(np.float64))


def built_in_choice(table: NodeTable, policy: str) -> NodeChoice | None:
    """The part of the policy that depends on the job or the moment."""
    match policy:
        case "LASTAVAILABLE":
            return TightestInTime(table)
        case "CPULOAD":
            return MostIdle(table)
        case "MAXBALANCE":
            return Balanced(table)
        case "CONTIGUOUS":
            return Contiguous()
        case "PRIORITY":
            formulas = [c.formula for c in table.settings.nodes.named.values() if c.formula]
            for name in {name for formula in formulas for name in formula.names}:
                if name.startswith("A"):
                    table.row(_SIZES[name[1:]])
            return ByFormula(table, formulas)
    return None
