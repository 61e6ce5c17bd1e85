"""The forms that a system call takes for 32-bit programs: under other names, or through a multiplexer."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen

MOST_ARGUMENTS = 6
# The names that one call may have. The last three are for forms that split or reorder their arguments.
_SPELLINGS = ("{}", "{}_time32", "{}_time64", "{}16", "{}32", "{}64", "ia32_{}", "ia32_{}64", "aarch32_{}")
# include/uapi/linux/net.h and ipc.h. On a 64-bit machine, send and recv are sendto and recvfrom.
_SOCKET_CALLS = (
    "socket bind connect listen accept getsockname getpeername socketpair sendto recvfrom sendto recvfrom shutdown "
    "setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg"
)
_SEND, _RECV = 9, 10
_IPC_CALLS = {
    **dict(enumerate(("semop", "semget", "semctl", "semtimedop"), start=1)),
    **dict(enumerate(("msgsnd", "msgrcv", "msgget", "msgctl"), start=11)),
    **dict(enumerate(("shmat", "shmdt", "shmget", "shmctl"), start=21)),
}


@frozen
class Form:
    """One entry point that may serve a call. Its `name` lacks the prefix that all have."""

    name: str
    # How many arguments, from the first, are in the same order as those of the 64-bit call.
    arguments_in_order: int = MOST_ARGUMENTS
    # For a multiplexer, the number in its first argument that chooses the call.
    selector: int | None = None
    # The arguments lie in an array, to which the second register points.
    has_array: bool = False
    # If it returns 0 for success: the argument that points to the result, and the size of that.
    result_at: tuple[int, int] | None = None

    @property
    def may_split_arguments(self) -> bool:
        """Whether a 64-bit number may take two registers."""
        return self.name.startswith(("ia32_", "aarch32_")) or self.name.endswith("statfs64")


# These replace a form of the same name.
_OTHER_FORMS = {
    "clone": (Form("ia32_clone", 3),),
    "fadvise64": (Form("ia32_fadvise64_64"), Form("aarch32_fadvise64_64", 1)),
    "getrlimit": (Form("old_getrlimit"),),
    "lseek": (Form("llseek", 1, result_at=(3, 8)),),
    "mmap": (Form("mmap_pgoff", 5), Form("aarch32_mmap2", 5), Form("ia32_mmap", 0)),
    "newuname": (Form("olduname", 0),),
    "rt_sigaction": (Form("sigaction", 1),),
    "rt_sigpending": (Form("sigpending", 0),),
    "rt_sigprocmask": (Form("sigprocmask", 1),),
    "rt_sigreturn": (Form("sigreturn", 0),),
    "rt_sigsuspend": (Form("sigsuspend", 0),),
    "select": (Form("old_select", 0),),
    "sendfile64": (Form("sendfile"),),
    "umount": (Form("oldumount", 1),),
    "wait4": (Form("waitpid", 3),),
}


def forms_of(call: str) -> list[Form]:
    """The forms that a call may have. `call` is the name of its tracepoints. A kernel has only some of them."""
    names = {spelling.format(stem) for stem in (call, call.removeprefix("new")) for spelling in _SPELLINGS}
    if call == "getdents":
        names.remove("getdents64")  # 64-bit programs have both calls too.
    by_name = {name: Form(name) for name in sorted(names)} | {each.name: each for each in _OTHER_FORMS.get(call, ())}
    forms = list(by_name.values())
    for number, name in enumerate(_SOCKET_CALLS.split(), start=1):
        if name == call:
            forms.append(Form("socketcall", 4 if number in (_SEND, _RECV) else MOST_ARGUMENTS, number, has_array=True))
    for number, name in _IPC_CALLS.items():
        if name == call:
            forms.append(Form("ipc", 0, number, result_at=(3, 4) if name == "shmat" else None))
    return forms
