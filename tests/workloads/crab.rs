// Functions that panic, with paths, methods and generics.
use std::panic;

mod shop {
    pub struct Cart(pub usize);

    impl Cart {
        #[inline(never)]
        pub fn add(&mut self, name: &str) -> usize {
            self.0 += name.bytes().map(usize::from).sum::<usize>();
            self.0
        }
    }

    #[inline(never)]
    pub fn parse(n: usize) -> usize {
        assert!(n % 10 != 9, "bad input");
        n
    }

    #[inline(never)]
    pub fn shown<T: ToString>(item: T) -> String {
        item.to_string()
    }
}

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let rounds = 99 + std::env::args().count();
    let mut cart = shop::Cart(0);
    let mut failed = 0;
    for n in 0..rounds {
        failed += panic::catch_unwind(|| shop::parse(n)).is_err() as usize;
        cart.add(&format!("{}{}", "pear", "plum")[..4 + n % 2]);
        cart.0 += shop::shown(n).len() + shop::shown(n as f64).len();
    }
    println!("{} {}", failed, cart.0);
}
