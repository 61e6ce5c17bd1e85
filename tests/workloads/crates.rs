// Strings, structs and enums, to be read by name.
use std::hint::black_box;

#[derive(Clone, Copy)]
pub enum Size { Small, Large }
pub struct Crate { weight: i16, label: String, size: Size }

#[inline(never)]
pub fn pack(item: &str, into: &Crate, size: Size, count: i32) -> i32 {
    black_box((item, into.weight, &into.label, into.size, size));
    black_box(count)
}

fn main() {
    let into = Crate { weight: -9, label: String::from("north"), size: Size::Large };
    let item = String::from("pears");
    for i in 0..20 {
        let size = if i < 5 { Size::Large } else { Size::Small };
        black_box(pack(black_box(&item[..4]), black_box(&into), black_box(size), black_box(-2)));
    }
}
