// Functions in the shapes that an optimiser gives C++. It prints how often each was entered, and how often it returned.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <ucontext.h>

#define APART __attribute__((noipa))
#define CALL(name, call) (entered[name]++, call, returned[name]++)
#define TRY(name, call) try { CALL(name, call); } catch (const std::exception &) {}

static std::map<std::string, int> entered, returned;
static ucontext_t outer, inner;
static volatile int sink;

namespace shop {
int stock = 77;

// The throw goes into a cold part.
APART int parse(int n)
{
    if (n % 10 == 9)
        throw std::runtime_error("bad input");
    return n;
}

// The only caller of its target, which it jumps to.
APART static int checked(int n) { return n % 5 ? n : throw std::range_error("fifth"); }
APART int forwards(int n) { return checked(n + 1); }
int (*volatile forwarding)(int) = forwards;

// It returns from its handler too.
APART int recovers(int n)
{
    try {
        if (n % 2)
            throw n;
    } catch (int) {
        return -1;
    }
    return 1;
}

// It may throw, and ends by jumping into the C library.
APART void releases(void *memory, int n)
{
    if (n % 4 == 0)
        throw std::logic_error("kept");
    free(memory);
}

APART int chooses(int n)
{
    switch (n % 7) {
    case 0: return sink + 3;
    case 1: return sink * 5;
    case 2: throw std::domain_error("two");
    case 3: return sink - 9;
    case 4: return sink ^ 1;
    case 5: return sink << 2;
    default: return 0;
    }
}

APART int descends(int depth) { return depth ? (sink = descends(depth - 1)) + 1 : throw std::length_error("bottom"); }
APART void yields() { sink = swapcontext(&inner, &outer); }
template <typename T> APART T larger(T a, T b) { return a > b ? a : b; }
APART std::string named(int n) { return std::to_string(n); }

struct Cart {
    APART Cart() { sink = 1; }
    APART virtual ~Cart() { sink = 2; }
    APART virtual int total() const { return 3; }
    APART int add(int n) { return n + 1; }
    APART int add(const char *text) { return *text; }
};

// It jumps through a pointer and may be called through one, so its return is out of sight.
APART int delegates(const Cart &cart) { return cart.total(); }
int (*volatile delegation)(const Cart &) = delegates;
}

static int refuses_to_compare(const void *, const void *) { throw std::invalid_argument("no order"); }

static void coroutine()
{
    for (int i = 0; i < 3; i++)
        CALL("yields", shop::yields());
}

int main()
{
    static char stack[1 << 16];
    int numbers[] = {3, 1, 2};

    for (int i = 0; i < 100; i++) {
        TRY("parse", shop::parse(i));
        TRY("forwards", shop::forwards(i));
        TRY("recovers", shop::recovers(i));
        TRY("releases", shop::releases(malloc(8), i));
        TRY("chooses", shop::chooses(i));
        CALL("larger", shop::larger(i, 5));
        CALL("larger", shop::larger(0.5, 1.5));
        CALL("named", shop::named(i));
        shop::Cart *cart = new shop::Cart;
        cart->add(i), cart->add("x"), cart->add("y"), shop::delegates(*cart);
        delete cart;
    }
    entered["descends"] += 5;
    TRY("descends", shop::descends(5));
    TRY("qsort", qsort(numbers, 3, sizeof(int), refuses_to_compare));
    CALL("qsort", qsort(numbers, 1, sizeof(int), refuses_to_compare));
    getcontext(&inner);
    inner.uc_stack = {stack, 0, sizeof(stack)}, inner.uc_link = &outer;
    makecontext(&inner, coroutine, 0);
    for (int i = 0; i < 4; i++)
        swapcontext(&outer, &inner);
    for (auto &[name, count] : entered)
        printf("%s %d %d\n", name.c_str(), count, returned[name]);
}
