/* Methods, references, base classes and strings, to be read by name. */
#include <string>
#include <string_view>

#define KEEP __attribute__((noinline))

volatile long seen;

namespace shop {
enum class Size : unsigned char { Small, Large };
struct Owned { virtual ~Owned() {} int owner = -7; };
struct Cart : Owned {
    long items = 0;
    std::string name = "a name that is too long to lie in the string itself";
    static int made;
    KEEP std::string add(const std::string &item, std::string_view note, std::string copied, Size size, int count);
};
int Cart::made = 12;

KEEP void doubles(int &number) { number *= 2; }

std::string Cart::add(const std::string &item, std::string_view note, std::string copied, Size size, int count)
{
    items += count;
    seen = item.size() + note.size() + note[0] + copied.size() + int(size) + made;
    return item;
}
}

int main(int argc, char **)
{
    shop::Cart cart;
    char note[] = "ripe, and more";
    int number = -7 * argc;
    shop::doubles(number);
    seen = number;
    for (int i = 0; i < 20; i++)
        cart.add("pear", std::string_view(note, 3 + argc), "copy", i < 5 ? shop::Size::Large : shop::Size::Small, -argc);
}
