"""`request`: one request of HTTP, PostgreSQL, Redis or DNS, from its first byte to its response's last."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, ProbeError, Reason
from perfbpfd.base.shapes import Option
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types, struct_named
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import UINT64, pointer_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.protocols import protocols
from perfbpfd.probes.protocols.base import Common, Protocol
from perfbpfd.probes.sources import socket_hooks
from perfbpfd.probes.sources.base import Matches, Site, Source, Statement, Wanted, fixed, unreadable, word_at
from perfbpfd.probes.sources.fentry import Fentry, site_if_allowed
from perfbpfd.probes.sources.functions import find_functions, signature_of
from perfbpfd.probes.sources.socket_hooks import RESULT, SocketHook
from perfbpfd.probes.sources.uprobe import Uprobe

REQUEST = "request"
_LIBSSL = "libssl"
_WITH_TLS = " with tls"
_NEEDS = "it takes Linux 5.17 with BTF on x86-64, or Linux 6.4 on arm64"


class RequestTarget(NamedTuple):
    """What follows `request` in the configuration."""

    protocol: Protocol
    follows_tls: bool

    @classmethod
    def parse(cls, target: str) -> RequestTarget:
        return cls(protocols()[target.removesuffix(_WITH_TLS)], target.endswith(_WITH_TLS))


class _Transfer(NamedTuple):
    """A function of libssl's that passes bytes. Its second argument is their address, if they can be read."""

    function: str
    is_out: bool
    # The argument that points to their number, if that is not the result.
    count_at: int | None = None
    is_readable: bool = True


_TRANSFERS = (
    _Transfer("SSL_read", is_out=False),
    _Transfer("SSL_read_ex", is_out=False, count_at=3),
    _Transfer("SSL_write", is_out=True),
    _Transfer("SSL_write_ex", is_out=True, count_at=3),
    _Transfer("SSL_write_ex2", is_out=True, count_at=4),
    _Transfer("SSL_sendfile", is_out=True, is_readable=False),
)


def _number(number: int) -> Operand:
    return fixed(Value(UINT64, nodes.Literal(int(number))))


def _socket(types: Types) -> Value:
    return Value(pointer_to(struct_named(types, "sock")), nodes.RequestWord(Common.SK))


def _as_request(site: Site, protocol: Protocol) -> Site:
    """The site with the arguments of a request, in the place of all that its own function offers."""
    early = {name: fixed(value) for name, value in protocol.arguments(late=False).items()}
    late = {name: fixed(value) for name, value in protocol.arguments(late=True).items()}
    not_yet = {name: unreadable(f"args.{name} is not known before the response") for name in late}
    return Site(
        site.function,
        site.entry,
        site.exits,
        arguments={"sk": _socket, **early, **not_yet},
        late_arguments=late,
        corrections={field.name: field.unless for field in protocol.fields if field.unless},
        statement=site.statement,
        signature=f"a request of {protocol.name}, with {', '.join(('sk', *early, *late))}",
        optional=site.optional,
        other_copy=site.other_copy,
        keeps_memory=False,
        unseen=site.unseen,
    )


def _kernel_site(hook: SocketHook, facts: Facts) -> Site:
    (function, *_), _ = find_functions(hook.function, "", facts)
    site, signature = site_if_allowed(function, facts), signature_of(function, facts)
    if site is None or signature is None:
        raise ProbeError(
            Reason.UNSUPPORTED, f"`request` needs fentry on {hook.function}, which this kernel lacks", _NEEDS
        )
    positions = (len(signature.parameters) if each == RESULT else each for each in hook.arguments)
    statement = Statement(hook.macro, tuple(word_at(WORD * position, UINT64) for position in positions))
    point = site.exits[0].point if RESULT in hook.arguments else site.entry
    return replace(site, entry=point, exits=(), statement=statement)


def _kernel_sites(protocol: Protocol, facts: Facts) -> Iterator[Site]:
    if not facts.has_trampolines or KernelTypes(facts).enumerator("BPF_FUNC_loop") is None:
        raise ProbeError(Reason.UNSUPPORTED, "`request` needs fentry and bpf_loop, which this kernel lacks", _NEEDS)
    hooks = socket_hooks.STREAM_HOOKS + (socket_hooks.DATAGRAM_HOOKS if protocol.has_datagrams else ())
    for hook in (*hooks, *([socket_hooks.HOOK_IF_PREEMPTIBLE] if facts.preempts_kernel_code else ())):
        if not hook.may_be_absent or facts.symbols.first_named(hook.function):
            yield _kernel_site(hook, facts)


def _with_statements(site: Site, at_entry: Statement, at_exit: Statement) -> Site:
    return replace(site, statement=at_entry, exits=tuple(replace(each, statement=at_exit) for each in site.exits))


def _in_libssl(facts: Facts, wanted: Wanted) -> Matches:
    """The sites in each copy of libssl. If there is none yet, the probe is planned again when one comes."""
    found = Matches()

    def sites(function: str, returns: Returns = Returns.PAIRED) -> list[Site]:
        of_function = Wanted(returns, frozenset({"arg0", "retval"}), wanted.unsafe_returns, is_scoped=wanted.is_scoped)
        matches = Uprobe().find(f"{_LIBSSL}:{function} if present", facts, of_function)
        found.skipped += matches.skipped
        return matches.sites

    for transfer in _TRANSFERS:
        for site in sites(transfer.function):
            assert site.retval
            count = _number(0) if transfer.count_at is None else site.positional[transfer.count_at]
            at_exit = Statement("TLS_EXIT", (_number(transfer.is_out), _number(transfer.is_readable), site.retval))
            found.sites.append(_with_statements(site, Statement("TLS_ENTRY", (*site.positional[:2], count)), at_exit))
    for site in sites("SSL_set_fd", Returns.UNHOOKED):
        ssl, descriptor, *_ = site.positional
        of_socket = (partial(find, descriptor) for find in (socket_hooks.socket_of, socket_hooks.identity_of))
        found.sites.append(replace(site, statement=Statement("TLS_SET_SOCKET", (ssl, *of_socket)), exits=()))
    for site in sites("SSL_free", Returns.UNHOOKED):
        found.sites.append(replace(site, statement=Statement("TLS_FREE", site.positional[:1]), exits=()))
    return found


class Request(Source):
    name = REQUEST
    help = "A request on any socket, on the server's side or the client's: http, postgres, redis or dns"
    terms = frozenset({"args"})
    pairs_by_itself = True

    def target(self) -> shapes.Shape:
        protocol = shapes.choice(*sorted(protocols()))
        options = {
            "protocol": Option(protocol, "The protocol to look for", required=True),
            "tls": Option(shapes.BOOLEAN, "Also read what programs pass through the shared libssl"),
        }

        def from_record(settings: shapes.Settings, _: Place) -> str:
            return str(settings.values["protocol"]) + (_WITH_TLS if settings.values.get("tls") else "")

        return shapes.either(protocol, shapes.then(shapes.record(options), from_record))

    def locations(self, target: str) -> tuple[str, ...]:
        return (_LIBSSL,) if RequestTarget.parse(target).follows_tls else ()

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        protocol, follows_tls = RequestTarget.parse(target)
        in_kernel = list(_kernel_sites(protocol, facts))
        in_libssl = _in_libssl(facts, wanted) if follows_tls else Matches()
        return Matches([_as_request(site, protocol) for site in (*in_kernel, *in_libssl.sites)], in_libssl.skipped)

    def explain(self, function: str, error: OSError) -> ProbeError:
        return (Uprobe() if function.startswith("SSL_") else Fentry()).explain(function, error)


SOURCES = [Request()]
