"""PostgreSQL, in version 3 of its protocol."""

from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.protocols.base import Field, Protocol

# The words with which a statement or its tag can begin, the most frequent first. Their numbers are in stored keys.
_COMMANDS = (
    *("other", "SELECT", "UPDATE", "INSERT", "BEGIN", "COMMIT", "DELETE", "SET", "ROLLBACK", "WITH", "END", "SHOW"),
    *("FETCH", "SAVEPOINT", "RELEASE", "START", "DISCARD", "DEALLOCATE", "COPY", "CALL", "MERGE", "ABORT", "ALTER"),
    *("ANALYZE", "CHECKPOINT", "CLOSE", "CLUSTER", "COMMENT", "CREATE", "DECLARE", "DO", "DROP", "EXECUTE", "EXPLAIN"),
    *("GRANT", "IMPORT", "LISTEN", "LOAD", "LOCK", "MOVE", "NOTIFY", "PREPARE", "REASSIGN", "REFRESH", "REINDEX"),
    *("RESET", "REVOKE", "SECURITY", "TABLE", "TRUNCATE", "UNLISTEN", "VACUUM", "VALUES"),
)
_WORDS = (int.from_bytes(command.encode()[:WORD], "little") for command in _COMMANDS[1:])
_NUMBER_OF_WORD = "".join(f"(word) == {word:#x} ? {number} : " for number, word in enumerate(_WORDS, start=1))
_FIELDS = (
    Field("command", is_late=True, names=tuple((command, number) for number, command in enumerate(_COMMANDS))),
    Field("sqlstate", is_late=True, words=1),
)
_DEFINITIONS = f"#define POSTGRES_NUMBER_OF(word) ({_NUMBER_OF_WORD}0)"
PROTOCOLS = [Protocol("postgres", _FIELDS, text="statement", has_statements=True, definitions=_DEFINITIONS)]
