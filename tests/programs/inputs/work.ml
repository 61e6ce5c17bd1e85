(* Variants, records, patterns, exceptions and a functor, without the standard library. *)
external ( + ) : int -> int -> int = "%addint"
external raise : exn -> 'a = "%raise"

type 'a tree = Leaf | Node of { left : 'a tree; value : 'a; right : 'a tree }
exception Empty

let rec size = function Leaf -> 0 | Node { left; right; _ } -> size left + 1 + size right
let top = function Leaf -> raise Empty | Node node -> node.value

module Twice (M : sig val once : int -> int end) = struct
  let run value = try M.once (M.once value) with Empty -> 0
end
