"""One attempt at the job, across all nodes: starting it, and agreeing on how it ended."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from rolemaker.cluster import detection, own
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.launch.children import Children, Failure
from rolemaker.launch.config import (
    LaunchConfig,
    command_line,
    label_of,
    local_roles,
    local_size,
    master_of,
    rendezvous_of,
)
from rolemaker.launch.losses import Losses
from rolemaker.launch.placement import NodeInfo, Placement, terms_of
from rolemaker.mpi import LEFT, bootstrap
from rolemaker.mpi.pmi_server import PmiServer
from rolemaker.mpi.ticket import Ticket
from rolemaker.net import network
from rolemaker.rendezvous import RendezvousHandler, RendezvousInfo
from rolemaker.rendezvous.parameters import join_timeout, network_endpoint
from rolemaker.roles.endpoint import Endpoint
from rolemaker.settings import LAUNCHER, Settings
from rolemaker.store.records import decode, encode

_POLL = 0.25  # for news from other nodes
_WAIT_FOR_CAUSE = 2.0  # after a process has failed only because a peer left


class Verdict(NamedTuple):
    """How a generation ended. The first node to store one decides for all."""

    status: int = 0
    report: str = ""
    is_growth: bool = False  # a node has come, which is no failure


class Superseded(Exception):
    """The nodes changed before this generation had started."""


class Generation:
    def __init__(
        self,
        config: LaunchConfig,
        handler: RendezvousHandler,
        info: RendezvousInfo,
        children: Children,
        say: Callable[[str], None],
    ) -> None:
        self.is_left_running = False  # this node has dropped out, and the others go on
        self._say = say
        self._lost_nodes: set[int] = set()  # that the job has gone on without
        self.children = children
        self.info = info
        self._config, self._handler = config, handler
        self._params = rendezvous_of(config)
        self._hosts: list[str] = []
        self._coordinator: PmiServer | None = None
        self._placement: Placement
        self._done_at: float | None = None  # when this node's processes had all succeeded
        self._consequence: tuple[Failure, float] | None = None  # with the time to wait for a cause

    def start(self, restarts_used: int) -> int:
        """Returns how many restarts the job has used, which a node that came late did not see."""
        config, info = self._config, self.info
        address = self._address()
        with contextlib.ExitStack() as held:  # so that no port is picked twice
            *ports, torch_port, paddle_port = (
                network.free_port(address, held) for _ in range(local_size(config) + 2)
            )
            stated, meeting = master_of(config).port, network_endpoint(self._params)
            if self._params.max_nodes == 1 and stated and stated != (meeting and meeting.port):
                torch_port = paddle_port = stated
            masters, roles = [torch_port, paddle_port], local_roles(config)
            node_info = NodeInfo(
                socket.gethostname(),
                address,
                ports,
                masters,
                roles,
                terms_of(config),
                restarts_used,
                label_of(config),
            )
            info.store.set(f"offers/{info.rank}", encode(node_info._asdict()))
            node_infos = [
                NodeInfo.parse(self._await(f"offers/{node}")) for node in range(info.world_size)
            ]
            self._hosts = [each.host for each in node_infos]
            placement = self._placement = Placement(config, node_infos, info.rank)
            if info.rank == 0:
                bootstrap.offer_ticket(info.store, address, self._start_coordinator)
            ticket = Ticket.parse(self._await(bootstrap.TICKET_KEY))
        # An outer launcher may have variables that cannot be removed, which one child would obey.
        is_in_doubt = placement.size == 1 and detection.sign_of_several(os.environ)
        choice = {LAUNCHER: own.SOURCE.name} if is_in_doubt else {}
        for rank in placement.local_ranks:
            with ticket.connect_pmi(rank) as pmi:
                self.children.start(
                    command_line(config),
                    placement.variables(rank, info.restart_count)
                    | bootstrap.pmi_variables(pmi.fileno(), rank, placement.size)
                    | ticket.variables()
                    | choice,
                    rank=rank,
                    name=placement.roster.name(rank),
                    label=placement.roster.roles([rank]),
                    attempt=info.restart_count,
                    pass_fds=[pmi.fileno()],
                )
        return max(each.restarts_used for each in node_infos)

    def _address(self) -> str:
        config = self._config
        if config.local_addr:
            return Endpoint.parse(config.local_addr, need_port=False).host
        if self._params.max_nodes == 1 and (master := master_of(config).host):
            if not network.is_own(master):
                raise ConfigError(
                    f"--master-addr is {master}, which is not this host, but the job has one node. "
                    "Give every node the job's --nnodes, or drop --master-addr."
                )
            return master
        return network.own_address(not self.info.is_on_one_host, network_endpoint(self._params))

    def _await(self, key: str) -> bytes:
        deadline = time.monotonic() + join_timeout(self._params)
        while (value := self.info.store.wait(key, _POLL)) is None:
            if self._handler.has_changed():
                raise Superseded
            if time.monotonic() > deadline:
                raise RendezvousError(f"A node joined, but never sent its {key}. Look at its log.")
        return value

    def _start_coordinator(self, listeners: list[socket.socket], secret: str) -> None:
        host_timeout = Settings.read().host_timeout
        self._coordinator = PmiServer(listeners, secret, self._placement.size, host_timeout)
        self._coordinator.start()

    def watch(self, interruption: Callable[[], Verdict | None], deadline: float) -> Verdict | None:
        """Wait until the generation has ended on any node, or succeeded on all. None if the
        deadline comes first; the next call then goes on from there."""
        while True:
            pause = min(0.02 if self._is_ending() else _POLL, deadline - time.monotonic())
            failure = self.children.next_failure(max(0.0, pause))
            if verdict := interruption():
                return self._drop_out(verdict) or self.propose(verdict)
            if failure and failure.loss and (losses := self._losses()):
                failure = losses.absorb(failure)
            if failure and not failure.is_consequence:
                return self.propose(Verdict(failure.status, failure.report))
            if (failure := failure or self._stranding()) and not self._consequence:
                self._consequence = failure, time.monotonic() + _WAIT_FOR_CAUSE
            if self._consequence and time.monotonic() > self._consequence[1]:
                return self.propose(Verdict(*self._consequence[0][:2]))
            if not (self._done_at or self._consequence or self.children.running):
                self.info.store.add_item("done", b"%d" % self.info.rank)
                self._done_at = time.monotonic()
            if self._done_at and len(set(self.info.store.items("done"))) == self.info.world_size:
                losses = self._losses()
                return self.propose(Verdict(0, losses.summary() if losses else ""))
            if self._params.max_nodes > 1 and (verdict := self._news()):
                return verdict
            if time.monotonic() >= deadline and not self.children.has_news:
                return None

    def _is_ending(self) -> bool:
        """Nodes tend to finish together, so look often at first."""
        return self._done_at is not None and time.monotonic() < self._done_at + 1

    def _stranding(self) -> Failure | None:
        rank = self._coordinator.stranded_by if self._coordinator else None
        if rank is None:
            return None
        name = self._placement.roster.name(rank)
        report = f"{name} ended without starting MPI, while others wait for it there."
        return Failure(1, report, is_consequence=True)

    def _news(self) -> Verdict | None:
        has_changed = self._handler.has_changed()
        if data := self.info.store.get("verdict"):
            return _parsed(data)
        if not has_changed:
            return None
        nodes, losses = set(self._handler.lost_ranks()), self._losses()
        if nodes and losses and 0 not in nodes:  # the first node has the coordinator
            if verdict := self._go_on_without(nodes, losses):
                return verdict
            if not self._handler.num_nodes_waiting():
                return None
        elif nodes:
            lost = [f"node {node} (host {self._hosts[node]})" for node in sorted(nodes)]
            return self.propose(Verdict(1, f"{' and '.join(lost)} stopped answering."))
        return self.propose(Verdict(0, "a node has joined.", is_growth=True))

    # Going on after a loss

    def _losses(self) -> Losses | None:
        """None unless the job continues past a failure."""
        roles = self.children.roles()
        hosts = self._placement.roster.hosts
        return Losses(self.info.store, hosts, roles, self._say) if roles else None

    def _go_on_without(self, nodes: set[int], losses: Losses) -> Verdict | None:
        """The first node speaks for those that are lost."""
        if self.info.rank in nodes:
            self.is_left_running = True
            return Verdict(1, "this node was out of reach, and the others have gone on without it.")
        for node in sorted(nodes - self._lost_nodes) if self._coordinator else ():
            assert self._coordinator
            cause = f"was on node {node}, which stopped answering"
            for rank in [rank for rank, at in enumerate(self._placement.nodes) if at == node]:
                if self._coordinator.reason(rank) != LEFT:
                    self._coordinator.expel(rank, cause)
                    if failure := losses.absorb(Failure(1, "", rank=rank, loss=f"{cause}.")):
                        return self.propose(Verdict(failure.status, failure.report))
            self.info.store.add_item("done", b"%d" % node)
            self._lost_nodes.add(node)
        return None

    def _drop_out(self, interruption: Verdict) -> Verdict | None:
        """A node that is told to stop is only a loss, if the job can do without it."""
        if self.info.rank == 0 or not (losses := self._losses()):
            return None
        loss = Failure(interruption.status, "", loss=f"was stopped, since {interruption.report}")
        with contextlib.suppress(RendezvousError):
            if any(losses.absorb(loss._replace(rank=r)) for r in self.children.running_ranks()):
                return None
            self.info.store.add_item("done", b"%d" % self.info.rank)
        self.is_left_running = True
        return interruption

    def propose(self, verdict: Verdict) -> Verdict:
        try:
            data = self.info.store.compare_set("verdict", None, encode(verdict._asdict()))
        except RendezvousError:
            if not verdict.status:
                raise
            return verdict  # a failure here says more than the loss of the store
        return _parsed(data) if data else verdict

    def stop_retrying(self) -> None:
        """The job is being stopped, which an outage of the store must not delay."""
        self.info.store.stop_retrying()

    def close(self) -> None:
        if self._coordinator:
            self._coordinator.stop()


def _parsed(data: bytes) -> Verdict:
    verdict = decode(data, status=int, report=str, is_growth=bool)
    return Verdict(*(verdict[name] for name in Verdict._fields))
