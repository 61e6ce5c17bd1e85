/* Functions whose arguments are read by name. The tests build it with several compilers, optimised and not. */
#include <stdbool.h>
#include <stdio.h>

#ifdef __clang__
#define KEEP __attribute__((noinline))
#else
#define KEEP __attribute__((noipa))
#endif

enum kind { KIND_SALE, KIND_REFUND, KIND_VOID = -1 };
struct address { int zip; const char *city; };
typedef struct { char flag; unsigned urgent : 1; int change : 5; enum kind kind; struct address *to; char code[4]; } order_t;
struct span { long from, to; };
struct pair { int left; short right; };
struct large { long words[3]; int last; };
volatile struct { short spare; int limit; } settings = {1, -42};
volatile long seen;

/* The double takes no integer register, the span takes two, and the last two are on the stack. */
KEEP int book(double price, struct span span, order_t *order, int delta, short quantity, bool paid, char mark, long total)
{
    seen += price + span.from + span.to + order->kind + delta + quantity + paid + mark + total + settings.limit;
    return delta;
}

/* Its result takes a hidden first argument. */
KEEP struct large widen(struct pair pair, struct large large, void *anything)
{
    seen += pair.left + pair.right + (long)anything;
    large.last++;
    return large;
}

KEEP order_t *pick(order_t *order) { seen++; return order; }
KEEP enum kind kind_of(order_t *order) { seen++; return order->kind; }
KEEP void lock(volatile void *which) { seen += !which; }

int main(int argc, char **argv)
{
    char city[] = "Oslo";
    struct address address = {150, city};
    lock(&seen), lock(&seen), lock(&settings.limit), lock(city);
    for (int i = 0; i < 100 * argc; i++) {
        order_t order = {0, i % 2, -3, i < 25 ? KIND_REFUND : i < 30 ? KIND_VOID : KIND_SALE, &address, "ab"};
        book(1.5 * argc, (struct span){7 * argc, 9 * argc}, &order, i < 75 ? -1 : 1, 3 * argc, i < 10, -5 * argc, argc);
        seen += widen((struct pair){-argc, 2 * argc}, (struct large){{1, 2, 3 * argc}, 4 * argc}, &address).last;
        seen += kind_of(pick(&order));
    }
}
