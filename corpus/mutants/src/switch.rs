//! Switches one mutant on. This file becomes a module of the mutated copy of Relace.

use std::collections::BTreeSet;
use std::env;
use std::sync::{LazyLock, Mutex};

/// The number of the mutant that is on. Zero is none.
static CHOSEN: LazyLock<usize> = LazyLock::new(|| {
    env::var("RELACE_MUTANT").map_or(0, |it| it.parse().expect("a mutant is a number"))
});
static REACHED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Returns the one of `mutants` that is on, or zero. With no mutant on, it prints each that the run
/// reaches, as no other can change the output.
pub(crate) fn pick(mutants: &[usize]) -> usize {
    let chosen = *CHOSEN;
    if chosen == 0 {
        let mut reached = REACHED.lock().expect("no thread panics with the lock");
        for mutant in mutants.iter().filter(|&&it| reached.insert(it)) {
            eprintln!("reached {mutant}");
        }
    }
    if mutants.contains(&chosen) { chosen } else { 0 }
}
