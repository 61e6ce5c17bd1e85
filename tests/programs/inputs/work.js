// Waits for the end of its input. Then: parsing, classes, regular expressions, errors, promises, hashes and zlib.
const fs = require("fs"), crypto = require("crypto"), zlib = require("zlib");
const print = (...values) => fs.writeSync(1, values.join(" ") + "\n");
fs.readSync(0, Buffer.alloc(1));

class Shape {
  #sides;
  constructor(sides) { this.#sides = sides; }
  get sides() { return this.#sides; }
}
function* shapes(count) { for (let sides = 3; sides < count; sides++) yield new Shape(sides); }
print([...shapes(12)].map(({ sides }) => sides * 1.5).sort((a, b) => b - a));
print(JSON.stringify(JSON.parse('{"a": [1, 2.5, null], "b": {"c": "é"}}')));
print("2024-02-29 and 1999-12-31".replace(/(\d+)-(\d+)-(\d+)/g, "$3.$2.$1"));
print(new Map([[1, 2]]).get(1), 2n ** 100n, eval("(x => x + 1)(41)"), new Date(0).toISOString());
try { null.field; } catch (error) { print(error.message); }
print(crypto.createHash("sha256").update("text").digest("hex"));
print(zlib.inflateSync(zlib.deflateSync(Buffer.from("text ".repeat(100)))).length);
(async () => print(await Promise.all([1, Promise.resolve(2)])))();
