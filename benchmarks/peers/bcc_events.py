"""bcc's side of `events`: bcc_events.py PROGRAM LOG WAKEUP_EVENTS. Appends a line of JSON to LOG for each call."""

import json
import sys
import time

from bcc import BPF

TEXT = """
struct event { u64 time, key; u32 pid; char comm[16]; };
BPF_PERF_OUTPUT(events);

int call(struct pt_regs *ctx)
{
    struct event event = {};

    event.time = bpf_ktime_get_ns();
    event.key = PT_REGS_PARM1(ctx);
    event.pid = bpf_get_current_pid_tgid() >> 32;
    bpf_get_current_comm(&event.comm, sizeof(event.comm));
    events.perf_submit(ctx, &event, sizeof(event));
    return 0;
}
"""


def main() -> None:
    program, path, wakeup = sys.argv[1], sys.argv[2], int(sys.argv[3])
    module = BPF(text=TEXT)
    events = module["events"]
    offset = time.time_ns() - time.monotonic_ns()
    with open(path, "a") as log:

        def write(_cpu: int, data: int, size: int) -> None:
            event = events.event(data)
            record = {
                "timestamp": (event.time + offset) / 1e9,
                "probe": "calls",
                "pid": event.pid,
                "comm": event.comm.decode(errors="replace"),
                "key": event.key,
            }
            log.write(json.dumps(record) + "\n")

        events.open_perf_buffer(write, page_cnt=64, lost_cb=lambda count: None, wakeup_events=wakeup)
        module.attach_uprobe(name=program, sym="site0", fn_name="call")
        print(json.dumps("attached"))
        while True:
            module.perf_buffer_poll(timeout=50)
            if wakeup > 1:
                module.perf_buffer_consume()
            log.flush()


main()
