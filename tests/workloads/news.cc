// Keeps some objects and deletes others, in each of C++'s ways, whenever it reads a line.
#include <cstdio>
#include <new>
#include <vector>

#define KEEP extern "C" __attribute__((noipa))

struct Plain {
    char bytes[100];
};
struct alignas(64) Aligned {
    char bytes[128];
};

static void *volatile seen;

template <class Type> static Type *shown(Type *object)
{
    return static_cast<Type *>(seen = object);
}

// It keeps 100 + 700 + 128 + 256 + 100 bytes.
KEEP void keeps()
{
    shown(new Plain), shown(new Plain[7]), shown(new Aligned), shown(new Aligned[2]), shown(new (std::nothrow) Plain);
}

KEEP void deletes()
{
    delete shown(new Plain);
    delete[] shown(new Plain[7]);
    delete shown(new Aligned);
    delete[] shown(new Aligned[2]);
    delete shown(new (std::nothrow) Plain);
    std::vector<int> growing;
    for (int number = 0; number < 100; number++)
        growing.push_back(number);
    shown(growing.data());
}

// The exception passes through operator new, which a return probe would not survive.
KEEP void fails()
{
    volatile std::size_t too_much = std::size_t(1) << 62;

    try {
        shown(new char[too_much]);
    } catch (const std::bad_alloc &) {
    }
}

int main()
{
    char line[64];

    for (int turn = 0; std::fgets(line, sizeof(line), stdin); turn++) {
        if (turn)
            keeps(), deletes(), fails();
        std::puts(""), std::fflush(stdout);
    }
}
