"""Classes, generators, errors, formatting and the built-in types, with no import."""


class Account:
    def __init__(self, owner):
        self.owner, self.entries = owner, []

    @property
    def balance(self):
        return sum(self.entries)


def fibonacci(count):
    a, b = 0, 1
    for _ in range(count):
        yield a
        a, b = b, a + b


account = Account("é")
account.entries += fibonacci(100)
print(f"{account.owner!r:>8} {account.balance:,} {2**0.5:.3f} {1j**2}")
print(sorted({word: len(word) for word in ["the", "quick", "fox"]}.items(), key=lambda item: item[::-1]))
print(b"a,b".split(b","), "Text".casefold().encode("utf-16"), {1, 2} ^ {2, 3}, divmod(10**30, 7))
try:
    account.missing()
except AttributeError as error:
    print(error)
