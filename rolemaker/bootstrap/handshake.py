"""What processes check and tell each other as they connect."""

import contextlib
from collections.abc import Sequence
from typing import Any

from rolemaker._util.digests import digest
from rolemaker._util.wording import listed
from rolemaker.collectives.communicator import Communicator
from rolemaker.errors import ConfigError
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.layout import Layout, LayoutSpec
from rolemaker.roles.plan import Plan
from rolemaker.runtime.context import Context


def gather(context: Context, step: str, item: object) -> list[Any]:
    """All-gather over a context that has no groups yet."""
    group = context.membership.group("start")
    group.name, group.members = "job", tuple(range(context.size))
    limit = context.settings.join_timeout
    gathered = Communicator(context, group).gather_unopened("connect", limit, (step, item))
    steps, items = zip(*gathered, strict=True)
    if len(set(steps)) > 1:
        rows = context.roster.table({rank: f"expects {step}" for rank, step in enumerate(steps)})
        raise ConfigError(
            f"The processes connect in different ways:\n{rows}\n"
            "Give all the same kind of role maker and layout, and a role each or none."
        )
    return list(items)


def _fingerprint(plan: Plan) -> str:
    """Equal for plans that mean the same, and short for any size."""
    endpoints = [text and str(Endpoint.parse(text).canonical()) for text in plan.endpoints]
    return str(digest((plan.roles, endpoints)))


def _require_same(context: Context, meaning: str, shown: str, what: str, fix: str) -> None:
    """Raise on every process, showing who has what, unless ``meaning`` is the same on all."""
    meanings, facts = zip(*gather(context, what, (meaning, shown)), strict=True)
    if len(set(meanings)) > 1:
        if len(set(facts)) == 1:
            facts = tuple(f"{shown} (variant {meanings.index(each)})" for each in meanings)
        rows = context.roster.table(dict(enumerate(facts)))
        raise ConfigError(f"The processes disagree on {what}:\n{rows}\n{fix}")


def plan_from_layout(context: Context, spec: LayoutSpec) -> Plan:
    """Apply a layout. It is parsed only now, so that a bad one fails every process."""
    plan, shown = None, repr(spec)
    try:
        layout = Layout.parse(spec)
        shown = layout.text
        plan = layout.plan(context.places)
    except ConfigError as error:
        problem = error
    meaning = _fingerprint(plan) if plan else str(problem)
    shown += f": {plan.summary() if plan else problem}"
    _require_same(context, meaning, shown, "the layout", "Pass the same layout on every process.")
    if plan is None:
        raise problem
    return plan


def gather_roles(context: Context, role: str | None) -> list[str | None]:
    """For a launcher that tells each process only its own role."""
    return gather(context, "a role from each process", role)


def plan_from_roles(context: Context, roles: Sequence[str | None]) -> Plan:
    if None in roles:
        rows = context.roster.table({at: role or "no usable role" for at, role in enumerate(roles)})
        raise ConfigError(
            f"The launcher gave only some processes a role:\n{rows}\nGive each a name such as "
            "'worker'; or, if the names are only labels, pass a layout that has none of them."
        )
    return Plan(filter(None, roles))


def settle(context: Context, plan: Plan, rank: int, own_endpoint: str | None) -> Plan:
    """Check that all have this plan and distinct ranks in it, and fill in missing endpoints."""
    stated = listed(filter(None, plan.endpoints))
    shown = plan.summary() + (f" at {stated}" if stated else "")
    _require_same(
        context, _fingerprint(plan), shown, "the roles", "Give all the same counts and lists."
    )
    if plan.size != context.size:
        raise ConfigError(
            f"The roles are {plan.summary()}, but the launcher started {context.size} processes. "
            f"Start {plan.size}, or change the roles."
        )
    with contextlib.ExitStack() as held:
        endpoint = plan.endpoints[rank] or own_endpoint or _free_endpoint(context, plan, held)
        claims, endpoints = zip(*gather(context, "the endpoints", (rank, endpoint)), strict=True)
    _check_claims(context, plan, claims)
    return Plan(plan.roles, endpoints)


def _free_endpoint(context: Context, plan: Plan, held: contextlib.ExitStack) -> str:
    is_spread = len({place.host for place in context.places}) > 1
    address = network.own_address(shared_with_other_hosts=is_spread)
    stated = {Endpoint.parse(text).port for text in plan.endpoints if text}
    while True:
        port = network.free_port(address, held)
        if port not in stated:
            return str(Endpoint(address, port))


def _check_claims(context: Context, plan: Plan, claims: Sequence[int]) -> None:
    if list(claims) != list(range(plan.size)):
        facts = {
            rank: f"says it is {plan.roles[claim]} {plan.role_rank(claim)}"
            for rank, claim in enumerate(claims)
            if claims.count(claim) > 1
        }
        raise ConfigError(
            f"Several processes claim one place:\n{context.roster.table(facts)}\n"
            "Give each process its own id within its role."
        )
