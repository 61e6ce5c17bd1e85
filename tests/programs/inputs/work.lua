-- Strings, tables, coroutines, errors, the collector, and a loop that is hot enough for a JIT.
local words = {}
for word in ("the quick brown fox jumps over the lazy dog"):gmatch("%a+") do words[#words + 1] = word:upper() end
table.sort(words, function(a, b) return a > b end)
print(table.concat(words, ","):gsub("O", "0"), ("%5.2f %q %x"):format(math.pi, "a\n", 255), #os.date("!%c", 0))

local Point = {}
Point.__index = Point
Point.__add = function(a, b) return setmetatable({ x = a.x + b.x }, Point) end
Point.__tostring = function(point) return "(" .. point.x .. ")" end
local sum = setmetatable({ x = 0 }, Point)
for step = 1, 300 do sum = sum + { x = step % 7 } end
print(sum)

local squares = coroutine.wrap(function() for n = 1, 20 do coroutine.yield(n * n) end end)
for _ = 1, 20 do io.write(squares(), " ") end
print(pcall(error, "thrown"))
print(pcall(function() return nil + 1 end))
print(load("return 1 +"))
print(load(string.dump(function(...) return select("#", ...) end))(1, 2, 3))

local total = 0
for n = 1, 2000 do total = total + (n % 3 == 0 and math.floor(math.sqrt(n)) or #tostring(n)) end
collectgarbage()
print(total, tonumber("0x10"), ("abc"):rep(3):reverse():byte(1, 3))
