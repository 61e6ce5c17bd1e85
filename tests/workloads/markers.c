/* USDT probes whose arguments lie wherever a compiler may leave them. Each passes the value in its name. */
#include <stdlib.h>
#include <sys/sdt.h>

long prices[4] = {10, 20, 30, 40};
struct { int first, second; } pair = {1, -2};
__thread long padding = 1;
__thread int worker = 43;
__thread short slots[4] = {5, 6, 7, 8};

__attribute__((noinline)) void fire(long index, int narrow, const int *row, double ratio)
{
    STAP_PROBE1(markers, indexed_30, prices[index]);
    STAP_PROBE1(markers, global_20, prices[1]);
    STAP_PROBE1(markers, member_minus_2, pair.second);
    STAP_PROBE1(markers, thread_43, worker);
    STAP_PROBE1(markers, thread_indexed_7, slots[index]);
    STAP_PROBE1(markers, row_3, row[narrow]);
    STAP_PROBE1(markers, byte_minus_2, (signed char)-narrow);
    STAP_PROBE1(markers, zero_0, 0);
    STAP_PROBE1(other, address, &prices[3]);
    STAP_PROBE1(other, real, ratio);
    STAP_PROBE12(other, twelve, 0, 1, index, 3, 4, 5, 6, 7, 8, 9, 10, narrow + 9);
}

/* A linker that drops this function keeps its note. */
void unused(void) { STAP_PROBE(other, dropped); }

int main(int argc, char **argv)
{
    int row[] = {1, 2, 3, argc};

    fire(argc + 1, argc + 1, row, argc * 2.5);
}
