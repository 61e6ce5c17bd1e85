"""`outermost`: of nested calls only the outermost is recorded, and one that was left by a longjmp hides no others."""

from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import sh
from tests.support.workloads import run

PROGRAM = """
#include <pthread.h>
#include <setjmp.h>
#include <unistd.h>
#define KEEP __attribute__((noipa))
static jmp_buf back;
static volatile long seen;

KEEP long inner(long owner, long size) { return seen = size; }
KEEP long jumps(long owner, long size) { return inner(owner, size); }
KEEP long recurses(long owner, long size) { return seen = size > 100 ? recurses(owner, size - 100) + 100 : size; }
KEEP long serves_another(long owner, long size) { return inner(owner + 1, 7) + seen; }
static void *in_thread(void *unused) { return (void *)inner(0, 5000); }
KEEP long waits(long owner, long size)
{
    pthread_t thread;
    pthread_create(&thread, 0, in_thread, 0);
    return seen = pthread_join(thread, 0);
}
KEEP long escapes(long owner, long size)
{
    if (size)
        longjmp(back, 1);
    return 0;
}
KEEP long helper(void) { return inner(0, 1) + seen; }
/* It leaves the stack above its call as it was. */
static inline __attribute__((always_inline)) void from_below(long size)
{
    void *volatile room = __builtin_alloca(4096 + seen % 2);
    seen = inner(0, size) + !room;
}

int main(int argc, char **argv)
{
    if (argc == 1) {
        inner(0, 1), jumps(0, 20), recurses(0, 300), serves_another(0, 0), waits(0, 0);
    } else if (!setjmp(back)) {
        escapes(0, 1);
    } else if (*argv[1] == 's') {
        inner(0, 1);
    } else if (*argv[1] == 'h') {
        helper();
    } else {
        for (int i = 0; i < 60; i++)
            from_below(1), usleep(1000);
    }
    return 0;
}
"""
FUNCTIONS = [f"TARGET:{name}" for name in ("inner", "jumps", "serves_another", "recurses", "waits", "escapes")]


def test_only_the_outermost_call_is_recorded(engine, configure, scrape, target, tmp_path):
    (tmp_path / "nested.c").write_text(PROGRAM)
    sh(f"gcc -O2 -pthread {tmp_path}/nested.c -o {target}")
    probes = f"""
        sizes: {{uprobe: {FUNCTIONS}, outermost: true, labels: [function], sum: arg1}}
        small: {{uprobe: "TARGET:recurses", outermost: true, filter: arg1 < 250}}
        owned: {{uprobe: {FUNCTIONS[:3]}, outermost: {{per: arg0}}, labels: [function], sum: arg1}}
        timed: {{uprobe: ["TARGET:inner", "TARGET:escapes"], outermost: true, latency: {{timeout: 50ms}}}}
    """
    engine.apply(configure(probes))
    run(target)
    metrics = scrape()
    sizes = {"inner": 5001, "jumps": 20, "recurses": 300, "serves_another": 0, "waits": 0}
    assert metrics.by("sizes_total", "function") == sizes
    assert metrics.books("sizes") == {"hits": 10, "recorded": 6, "filtered": 4}
    assert metrics.books("small") == {"hits": 3, "filtered": 3}, (
        "a call that the filter rejects hides those inside it too"
    )
    assert metrics.by("owned_total", "function") == {"inner": 5008, "jumps": 20, "serves_another": 0}

    run(target, "same depth")
    assert scrape().books("sizes") == {"hits": 12, "recorded": 7, "filtered": 4, "missed_return": 1}

    # Only x86-64 keeps a return address at a known place, where the call of the helper replaces it.
    run(target, "helper")
    assert scrape().books("sizes")["recorded"] == (8 if MACHINE == "x86_64" else 7)

    before = scrape().books("timed")
    run(target, "deeper")
    after = scrape().books("timed")
    assert after["recorded"] >= before["recorded"] + 10
    assert after["expired"] >= 1
