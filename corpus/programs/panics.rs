// Rust's standard library, with panics, drops, trait objects, threads and backtraces.
//@ build optimised: rustc -Copt-level=2 -Cstrip=none
//@ build debug-bfd: rustc -Clinker-features=-lld -Crelocation-model=static
//@ build static-lto: rustc -Copt-level=s -Clto -Ctarget-feature=+crt-static
//@ flags: --edition=2024 -Clink-arg=-Wl,--strip-debug
//@ moved: evaluate with_guards frame_count

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::hint::black_box;
use std::{panic, process, thread};

struct Noisy(u32);

impl Drop for Noisy {
    fn drop(&mut self) {
        print!("drop {} {} ", self.0, thread::panicking());
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn evaluate(operation: u8, values: &[i64]) -> i64 {
    match operation {
        0 => values.iter().sum(),
        1 => values[values.len() / 2 + 2],
        2 => values[0] / values[1],
        3 => format!("{values:?}").len() as i64,
        4 => panic::panic_any(values[0]),
        5 => "x".parse::<i64>().unwrap(),
        6 => values[0].checked_pow(40).expect("too large"),
        _ => -1,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn with_guards(operation: u8, then: &dyn Fn(i64) -> i64) -> i64 {
    let _outer = Noisy(1);
    let values = black_box(vec![9, 0, 4]);
    let first = evaluate(black_box(0), &values);
    let _inner = Box::new(Noisy(2));
    then(first + evaluate(operation, &values))
}

/// The standard library finds the names by reading this program's own symbol table.
#[unsafe(no_mangle)]
#[inline(never)]
fn frame_count(depth: u32) -> usize {
    if depth == 0 {
        let trace = Backtrace::force_capture().to_string();
        // A stripped file has no names, but each frame still has a numbered line.
        let is_frame = |line: &&str| line.trim_start().starts_with(char::is_numeric);
        return trace.lines().filter(is_frame).count();
    }
    black_box(frame_count(black_box(depth - 1)))
}

fn main() {
    panic::set_hook(Box::new(|_| print!("panic ")));
    let mut results = BTreeMap::new();
    for operation in 0..8 {
        let result = panic::catch_unwind(|| with_guards(black_box(operation), &|x| x * 2));
        let result = result.map_err(|payload| payload.downcast_ref::<i64>().copied());
        results.insert(operation, result);
    }
    println!("{results:?}");
    assert!(thread::spawn(|| with_guards(4, &|x| x)).join().is_err());
    assert_eq!(frame_count(black_box(4)), frame_count(black_box(0)) + 4);
    process::exit(42);
}
