"""DNS, over UDP and TCP."""

from perfbpfd.probes.protocols.base import Field, Protocol

# From the IANA's registry of DNS parameters.
_TYPES = {
    "A": 1,
    "NS": 2,
    "CNAME": 5,
    "SOA": 6,
    "PTR": 12,
    "HINFO": 13,
    "MX": 15,
    "TXT": 16,
    "AAAA": 28,
    "SRV": 33,
    "NAPTR": 35,
    "DNAME": 39,
    "DS": 43,
    "SSHFP": 44,
    "RRSIG": 46,
    "NSEC": 47,
    "DNSKEY": 48,
    "NSEC3": 50,
    "TLSA": 52,
    "SVCB": 64,
    "HTTPS": 65,
    "IXFR": 251,
    "AXFR": 252,
    "ANY": 255,
    "URI": 256,
    "CAA": 257,
}
_CODES = (
    *("NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"),
    *("YXDOMAIN", "YXRRSET", "NXRRSET", "NOTAUTH", "NOTZONE"),
)
_FIELDS = (
    Field("type", names=tuple(_TYPES.items())),
    Field("rcode", is_late=True, names=tuple((name, code) for code, name in enumerate(_CODES))),
)
# No resolver waits longer: that is the most that glibc's option `timeout` allows.
PROTOCOLS = [Protocol("dns", _FIELDS, text="name", is_in_order=False, has_datagrams=True, timeout=30.0)]
